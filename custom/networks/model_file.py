"""model.pt: a plain state dict, as the Model Zoo and MONAI Label expect, whose `card` buffer describes it."""

import io
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from custom.errors import InputError
from custom.files import write_bytes

FORMAT_VERSION = 2


class NotOurModel(InputError):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} is damaged or not from this bundle. Use a run's model.pt.")


@dataclass
class ModelCard:
    """All that inference needs besides the weights. It holds no path and no patient data.

    Attributes:
        classes: empty for a pre-trained encoder.
        takes: "volumes" or "slices".
        phantom: trained on generated scans.
        seen: the marks of the slices that it learned from.
        calibration: the fields of `Calibration`; None before it is fitted.
    """

    classes: list[str]
    normal_class: str | None
    takes: str
    phantom: bool
    network: dict[str, Any]
    preprocessing: dict[str, Any]
    seen: str = ""
    calibration: dict[str, Any] | None = None
    format_version: int = field(default=FORMAT_VERSION)


def require_normal_class(normal_class: str | None, target_sensitivity: float | None) -> None:
    if target_sensitivity is not None and normal_class is None:
        raise InputError("--target_sensitivity needs to know the healthy class. Train with --normal_class.")


def write_tensors(path: Path, content: Any) -> None:
    buffer = io.BytesIO()  # torch.save would report a full disk as a stream position mismatch
    torch.save(content, buffer)
    write_bytes(path, buffer.getbuffer())


def save_model(path: Path, network: nn.Module, card: ModelCard) -> None:
    state = {name: value.detach().cpu().contiguous() for name, value in network.state_dict().items()}
    if not all(value.isfinite().all() for value in state.values()):
        raise InputError("The weights are no longer finite, so they were not saved. Lower --learning_rate.")
    state["card"] = torch.frombuffer(bytearray(json.dumps(asdict(card)).encode()), dtype=torch.uint8)
    write_tensors(path, state)


def card_in(state: Mapping[str, Tensor], name: object) -> ModelCard:
    try:
        described = json.loads(state["card"].cpu().numpy().tobytes())
    except Exception as error:
        raise NotOurModel(name) from error
    if described["format_version"] > FORMAT_VERSION:
        raise InputError(f"{name} comes from a newer release. Upgrade to read it.")
    if described["format_version"] < FORMAT_VERSION:
        raise InputError(f"{name} learned from slices as releases before 0.3.0 drew them. Train it again.")
    return ModelCard(**described)


class ModelFile:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(str(path)).expanduser()
        if not self.path.is_file():
            raise InputError(f"There is no model at {self.path}. Train one first, or pass --checkpoint its model.pt.")
        try:
            self.state: dict[str, Tensor] = torch.load(self.path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise NotOurModel(self.path) from error
        self.card = card_in(self.state, self.path)

    def classifier(self, target_sensitivity: float | None = None) -> ModelCard:
        """The card, with the stored target sensitivity replaced if one is given."""
        if not self.card.classes:
            raise InputError(
                f"{self.path} is a pre-trained encoder, and knows no classes. Make a classifier from it with "
                "train.json, fewshot.json or pneumonia-ct adapt."
            )
        if target_sensitivity is None:
            return self.card
        require_normal_class(self.card.normal_class, target_sensitivity)
        return replace(
            self.card, calibration={**(self.card.calibration or {}), "target_sensitivity": target_sensitivity}
        )

    def encoder_state(self) -> dict[str, Tensor]:
        prefix = "encoder."
        return {name.removeprefix(prefix): value for name, value in self.state.items() if name.startswith(prefix)}

    def lesion_direction(self) -> Tensor | None:
        if (finder := self.state.get("head.finder.weight")) is None:
            return self.state.get("head.lesion_direction")
        return (finder[0] - finder.mean()) / self.state["head.spread"]

    def load_into(self, network: nn.Module) -> nn.Module:
        network.register_buffer("card", self.state["card"].clone())
        try:
            network.load_state_dict(self.state)
        except RuntimeError as error:
            raise InputError(
                f"{self.path} does not fit network_def. Use the definition it was trained with."
            ) from error
        return network.eval()


def own_model(weights: str | Path | None) -> ModelFile | None:
    """None for anything but a model.pt of this bundle, such as a file of timm weights."""
    if weights is None or not Path(str(weights)).expanduser().is_file():
        return None
    try:
        return ModelFile(weights)
    except NotOurModel:
        return None


def backbone_of(weights: str | Path | None, default: str) -> str:
    model = own_model(weights)
    return default if model is None else model.card.network["backbone"]
