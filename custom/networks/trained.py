"""A trained classifier as other programs get it: MONAI Label, the Model Zoo's tools, TorchScript and ONNX."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from custom.errors import InputError
from custom.networks.classifier import ScanClassifier
from custom.networks.model_file import ModelFile, card_in
from custom.networks.scaling import scaled


class TrainedClassifier(ScanClassifier):
    """Its output is calibrated, and it refuses weights that do not fit, even when they are loaded non-strictly."""

    normal: int | None
    card: Tensor

    def __init__(self, model: ModelFile) -> None:
        self.described = model.classifier()
        super().__init__(**self.untrained_parts(self.described.network))
        model.load_into(self)

    def forward(self, scans: Tensor) -> Tensor:
        """Scans [B, 1, S, H, W] in [0, 1], with no padding, to log probabilities [B, classes]."""
        features = self.encoder(scans.transpose(1, 2).flatten(0, 1)).reshape(scans.shape[0], scans.shape[2], -1)
        logits = self.head.classify(features, features.new_ones(features.shape[:2]) > 0)
        return scaled(logits, self.sharpness, self.normal, self.normal_sharpness, self.normal_shift)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        card = card_in(state_dict, "The checkpoint")
        for part in ("classes", "takes", "network", "preprocessing"):
            if getattr(card, part) != getattr(self.described, part):
                raise InputError(f"The checkpoint differs from this model in its {part}. Load it as a new model.pt.")
        self.register_buffer("card", state_dict["card"].clone())
        loaded = nn.Module.load_state_dict(self, state_dict, True, assign)
        self.described, fitted = card, card.calibration or {}
        self.sharpness, self.normal = fitted.get("sharpness", 1.0), fitted.get("normal")
        self.normal_sharpness, self.normal_shift = fitted.get("normal_sharpness", 1.0), fitted.get("normal_shift", 0.0)
        return loaded
