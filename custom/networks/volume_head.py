"""MONAI's 3D DenseNet-121, the stock choice for classifying volumes, in the shape of an encoder and a head."""

import math

import torch
from monai.networks.nets import DenseNet121
from torch import Tensor, nn
from torch.nn.functional import interpolate

DEPTH = 32


class Pixels(nn.Module):
    """The backbone `pixels`: a slice's features are its pixels."""

    num_features = 0
    feature_info = ({"module": "identity"},) * 2

    def __init__(self) -> None:
        super().__init__()
        self.identity = nn.Identity()
        self.gain = nn.Parameter(torch.ones([]), requires_grad=False)  # encoders tell their device by a parameter

    def forward_features(self, slices: Tensor) -> Tensor:
        return self.gain * slices

    def forward_head(self, maps: Tensor) -> Tensor:
        return maps.flatten(1)


class VolumeHead(nn.Module):
    """The pixels [N, H x W] of scans laid end to end, and their lengths [B], to logits [B, classes].

    It is a baseline for comparisons, and cannot be exported.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.densenet, self.dropout = DenseNet121(spatial_dims=3, in_channels=1, out_channels=classes), nn.Identity()

    def standardise_like(self, features: Tensor) -> None:
        """Its batch norm does that."""

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        side = math.isqrt(features.shape[1])
        scans = [scan.reshape(1, 1, -1, side, side) for scan in features.split(lengths.tolist())]
        volumes = torch.cat([interpolate(scan, (DEPTH, side, side), mode="trilinear") for scan in scans])
        return self.densenet(volumes.contiguous(memory_format=torch.channels_last_3d))
