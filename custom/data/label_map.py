"""What the source set's labels mean in the target's terms."""

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from custom.data.label_files import plain_form
from custom.errors import InputError


def label_meanings(
    source_classes: Sequence[str], classes: Sequence[str], label_map: Mapping[str, Sequence[str]]
) -> Tensor:
    """Which target classes each source class may be, bool [source classes, classes]. An unknown one may be any."""
    meanings = torch.tensor([[plain_form(own) == plain_form(name) for name in classes] for own in source_classes])
    mapped = [_index(own, source_classes, "source") for own in label_map]
    for row, (own, names) in zip(mapped, label_map.items(), strict=True):
        if mapped.count(row) > 1:
            raise InputError(f"--label_map names the source class {own!r} twice. List its target classes once.")
        meanings[row] = False
        meanings[row, [_index(name, classes, "target") for name in names]] = True
    return meanings | ~meanings.any(dim=1, keepdim=True)


def unmapped(source_classes: Sequence[str], meanings: Tensor) -> list[str]:
    return [name for name, anything in zip(source_classes, meanings.all(dim=1), strict=True) if anything]


def unmapped_notice(names: Sequence[str], classes: Sequence[str]) -> str:
    form = json.dumps({name: ["..."] for name in names})
    return (
        f"The source's {', '.join(names)} examples teach the model nothing, because no target class has that name. "
        f"Say what they are with --label_map, as '{form}', "
        f"filling in one or more of {', '.join(classes)}."
    )


def _index(name: str, classes: Sequence[str], side: str) -> int:
    known = [plain_form(one) for one in classes]
    if plain_form(name) not in known:
        raise InputError(f"--label_map names {name!r}, which is no {side} class. Choose from: {', '.join(classes)}.")
    return known.index(plain_form(name))
