"""The classifier: an encoder on each slice, then a head over the scan."""

import math
from typing import Any

from torch import Tensor, nn

from custom.errors import InputError
from custom.networks.encoder import SliceEncoder
from custom.networks.few_shot_heads import HEADS
from custom.networks.scan_head import ScanHead
from custom.networks.volume_head import VolumeHead


class ScanClassifier(nn.Module):
    """The paper's target model with `pooling="lstm"`; its 2D source model with `"mean"` over one slice.

    Args:
        normal: the index of the healthy class, if there is one.
        top_slices: how many slices decide whether a scan is diseased; 0 pools them all, as the paper does.
        few_shot_head: "prototypes" or "linear", in place of the head that the other arguments describe.
    """

    def __init__(
        self,
        encoder: SliceEncoder,
        classes: int,
        pooling: str = "lstm",
        hidden_size: int = 128,
        dropout: float = 0.3,
        normal: int | None = None,
        top_slices: int = 0,
        few_shot_head: str | None = None,
    ) -> None:
        super().__init__()
        if pooling not in ("lstm", "mean", "densenet3d"):
            raise ValueError(f"pooling must be 'lstm', 'mean' or 'densenet3d', not {pooling!r}")
        self.encoder = encoder
        self.settings: dict[str, Any] = {"backbone": encoder.name, "classes": classes, "normal": normal}
        self.settings["top_slices"] = top_slices = 0 if normal is None else top_slices
        self.judges_slices = pooling != "densenet3d"
        if not self.judges_slices:
            self.head: Any = VolumeHead(classes)
            self.settings |= {"pooling": pooling, "top_slices": 0}
        elif few_shot_head is None:
            self.head = ScanHead(encoder.width, classes, pooling, hidden_size, dropout, normal or 0, top_slices)
            self.settings |= {"pooling": pooling, "hidden_size": hidden_size}
        else:
            self.head = HEADS[few_shot_head](encoder.width, classes, top_slices)
            if encoder.lesion_direction is not None:
                self.head.lesion_direction.copy_(encoder.lesion_direction)
            self.settings |= {"few_shot_head": few_shot_head}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> ScanClassifier:
        """An untrained network of the shape that `settings` records."""
        return cls(**cls.untrained_parts(settings))

    @staticmethod
    def untrained_parts(settings: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(settings)
        return {"encoder": SliceEncoder(arguments.pop("backbone"), pretrained=False), **arguments}

    def summary(self, features: Tensor) -> Tensor:
        """What familiarity is judged by. model.pt stores its statistics, so it must not be a picture."""
        mean = features.mean(dim=0)
        return mean if self.judges_slices else mean.view(-1, math.isqrt(len(mean))).mean(dim=1)

    def forward(self, scans: Tensor) -> Tensor:
        """Engines call the two parts. `monai.bundle.load` would hand this out, with any weights that happen to fit."""
        raise InputError(
            "This network is the one that training starts from, not your model. "
            "Run pneumonia-ct export on the model, and load the export."
        )
