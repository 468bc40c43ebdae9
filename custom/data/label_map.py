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


def unusable(source_classes: Sequence[str], meanings: Tensor) -> list[str]:
    """The classes that may be anything; or all, if the rest have one meaning, which would only mark their origin."""
    known = ~meanings.all(dim=1)
    several = len({tuple(row) for row in meanings[known].tolist()}) > 1
    return [name for name, is_known in zip(source_classes, known, strict=True) if not (is_known and several)]


def unmapped_notice(names: Sequence[str], classes: Sequence[str]) -> str:
    form = json.dumps({name: ["..."] for name in names})
    return (
        f"The source's {', '.join(names)} examples teach the model nothing. Source labels are used only where at "
        f"least two are known in the target's terms. Give --label_map '{form}', filling in one or more of "
        f"{', '.join(classes)}."
    )


def _index(name: str, classes: Sequence[str], side: str) -> int:
    known = [plain_form(one) for one in classes]
    if plain_form(name) not in known:
        raise InputError(f"--label_map names {name!r}, which is no {side} class. Choose from: {', '.join(classes)}.")
    return known.index(plain_form(name))
