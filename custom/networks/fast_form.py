"""A trained encoder in its fastest form for scoring."""

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from custom.networks.encoder import SliceEncoder, normalised


class _FeatureMaps(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, slices: Tensor) -> Tensor:
        return self.backbone.forward_features(slices)  # type: ignore[operator]


class FastEncoder:
    """uint8 slices [N, 1, H, W] to the last feature maps, float32 [N, D, h, w].

    It is a copy with batch norm folded into the convolutions, cast once rather than on every call.
    """

    def __init__(self, encoder: SliceEncoder, bfloat16: bool) -> None:
        self.dtype = torch.bfloat16 if bfloat16 else torch.float32
        folded = fuse(_FeatureMaps(encoder.backbone).eval())
        self.layers = folded.to(self.dtype).to(memory_format=torch.channels_last).requires_grad_(False)

    def __call__(self, slices: Tensor) -> Tensor:
        return self.layers(normalised(slices / 255).to(self.dtype)).float()
