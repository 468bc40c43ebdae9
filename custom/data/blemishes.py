"""Blemish slices on purpose, so that screening can learn what a blemish looks like."""

import torch
from torch import Tensor
from torch.nn import functional

STROKES = 6


def scribbled(slices: Tensor) -> Tensor:
    """uint8 [N, 1, H, W] with straight strokes of one grey, half of them upright or level as a frame's are."""
    count, size = len(slices), slices.shape[-1]

    def uniform(low: float, high: float, strokes: int = STROKES) -> Tensor:
        return torch.empty(count, strokes, 1, 1).uniform_(low, high)

    places = torch.linspace(0, 1, size)
    down, across = places[:, None] - uniform(0.15, 0.85), places - uniform(0.15, 0.85)
    angle = torch.where(uniform(0, 1, 1) < 0.5, uniform(0, 2), uniform(0, 2).floor()) * torch.pi / 2
    along, beside = across * angle.cos() + down * angle.sin(), down * angle.cos() - across * angle.sin()
    inside = torch.minimum(uniform(0.04, 0.16) - along.abs(), uniform(0.004, 0.012, 1) - beside.abs())
    ink = (inside * size + 0.5).clamp(0, 1).amax(dim=1, keepdim=True)
    return torch.lerp(slices.float(), uniform(-80, 335, 1).clamp(0, 255), ink).byte()


def warped(slices: Tensor) -> Tensor:
    count, size = len(slices), slices.shape[-1]
    field = torch.randn(count, 2, 6, 6) * torch.empty(count, 1, 1, 1).uniform_(0.06, 0.2)
    field = functional.interpolate(field, size, mode="bicubic").permute(0, 2, 3, 1)
    grid = functional.affine_grid(torch.eye(2, 3).expand(count, 2, 3), list(slices.shape), align_corners=False)
    return functional.grid_sample(slices.float(), grid + field, padding_mode="border", align_corners=False).byte()


def blotches(slices: Tensor) -> Tensor:
    """Pictures of nothing, in the shape of `slices`."""
    count, size = len(slices), slices.shape[-1]
    scales = [functional.interpolate(torch.randn(count, 1, cells, cells), size, mode="bicubic") for cells in (3, 9, 40)]
    noise = sum(scale * torch.rand(count, 1, 1, 1) ** power for power, scale in enumerate(scales, 1))
    return (255 * torch.sigmoid(noise * torch.empty(count, 1, 1, 1).uniform_(0, 3).exp())).byte()
