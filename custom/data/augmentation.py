"""Training augmentation, on whole batches on the training device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from custom.data.batches import Batch

SLICES_AT_ONCE = 64


@dataclass
class ScanAugmentation:
    """One random draw a scan, shared by its slices. Each number is the largest change either way.

    Args:
        rotation: degrees.
        zoom, shift: shares of the slice.
        brightness, contrast: shares of the grey range.
        flip: mirror left and right.
        reverse: reverse the slice order, which image stacks leave unknown.
    """

    rotation: float = 10
    zoom: float = 0.1
    shift: float = 0.05
    brightness: float = 0.1
    contrast: float = 0.1
    flip: bool = True
    reverse: bool = True

    def __call__(self, batch: Batch) -> Batch:
        draws = (torch.rand(len(batch.lengths), 9) * 2 - 1).repeat_interleave(batch.lengths, dim=0)
        order = torch.arange(len(draws))
        if self.reverse:
            mirror = (2 * batch.lengths.cumsum(0) - batch.lengths - 1).repeat_interleave(batch.lengths)
            order = torch.where(draws[:, 8] < 0, mirror - order, order)
        draws, order = draws.to(batch.slices.device), order.to(batch.slices.device)
        parts = [self._distort(batch.slices[rows], draws[rows]) for rows in order.split(SLICES_AT_ONCE)]
        return batch._replace(slices=torch.cat(parts))

    def _distort(self, slices: Tensor, draws: Tensor) -> Tensor:
        turn, wide, tall, right, down, light, steep, side, _ = draws.unbind(dim=1)
        angle = turn * math.radians(self.rotation)
        wide, tall = 1 + wide * self.zoom, 1 + tall * self.zoom
        if self.flip:
            wide = wide.copysign(side)
        rows = [wide * angle.cos(), -tall * angle.sin(), right * 2 * self.shift]
        rows += [wide * angle.sin(), tall * angle.cos(), down * 2 * self.shift]
        grid = functional.affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), list(slices.shape), align_corners=False)
        moved = functional.grid_sample(slices.float(), grid, padding_mode="border", align_corners=False)
        gain, level = 1 + steep.view(-1, 1, 1, 1) * self.contrast, light.view(-1, 1, 1, 1) * self.brightness * 255
        return ((moved - 127.5) * gain + 127.5 + level).round_().clamp_(0, 255).to(torch.uint8)
