"""A trained encoder in its fastest form for scoring."""

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from custom.networks.encoder import SliceEncoder, normalised

FLOAT32_STAGES = 2


class _FeatureMaps(nn.Module):
    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, slices: Tensor) -> Tensor:
        return self.backbone.forward_features(slices)  # type: ignore[operator]


class FastEncoder:
    """uint8 slices [N, 1, H, W] to the last feature maps, float32 [N, D, h, w].

    It is a copy with batch norm folded into the convolutions. With `bfloat16`, the first stages stay in
    float32: the rest of the network amplifies their rounding, which moves probabilities by several points.
    """

    def __init__(self, encoder: SliceEncoder, bfloat16: bool) -> None:
        self.pool = encoder.pool
        self.layers = fuse(_FeatureMaps(encoder.backbone).eval()).to(memory_format=torch.channels_last)
        self.layers.requires_grad_(False)
        early = encoder.first_stages(FLOAT32_STAGES)
        for name, layer in self.layers.get_submodule("backbone").named_modules():
            if bfloat16 and isinstance(layer, nn.Conv2d) and name not in early:
                layer.bfloat16().register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())

    def __call__(self, slices: Tensor) -> Tensor:
        return self.layers(normalised(slices / 255)).float()

    def features(self, slices: Tensor, chunk_size: int) -> Tensor:
        return torch.cat([self.pool(self(chunk)) for chunk in slices.split(chunk_size)])
