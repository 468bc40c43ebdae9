"""A trained encoder in its fastest form for scoring."""

import copy

import torch
from timm.layers import BatchNormAct2d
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


def _with_plain_norms(backbone: nn.Module) -> nn.Module:
    """A copy in which timm's joint layers of batch norm and activation are two, since `fuse` knows only torch's."""
    backbone = copy.deepcopy(backbone)
    for name, joint in list(backbone.named_modules()):
        if isinstance(joint, BatchNormAct2d):
            norm = nn.BatchNorm2d(joint.num_features, joint.eps, affine=joint.affine)
            norm.load_state_dict(joint.state_dict(), assign=True)
            backbone.set_submodule(name, nn.Sequential(norm, joint.act))
    return backbone


class FastEncoder:
    """uint8 slices [N, 1, H, W] to the last feature maps, float32 [N, D, h, w].

    It is a copy with batch norm folded into the convolutions. With `bfloat16`, the first stages stay in
    float32: the rest of the network amplifies their rounding, which moves probabilities by several points.
    """

    def __init__(self, encoder: SliceEncoder, bfloat16: bool) -> None:
        self.pool = encoder.pool
        self.layers = fuse(_FeatureMaps(_with_plain_norms(encoder.backbone)).eval(), inplace=True)
        self.layers.to(memory_format=torch.channels_last).requires_grad_(False)
        early = encoder.first_stages(FLOAT32_STAGES)
        for name, layer in self.layers.get_submodule("backbone").named_modules():
            if bfloat16 and isinstance(layer, nn.Conv2d) and name not in early:
                layer.bfloat16().register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())

    def __call__(self, slices: Tensor) -> Tensor:
        return self.layers(normalised(slices / 255)).float()

    def features(self, slices: Tensor, chunk_size: int) -> Tensor:
        return torch.cat([self.pool(self(chunk)) for chunk in slices.split(chunk_size)])
