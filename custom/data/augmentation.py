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
        zoom: inwards, as a share of the slice, like a tight crop; outwards, a third of that.
        shift: a share of the slice.
        brightness: of black, as a share of the grey range. White, which is all but lung, stays white.
        contrast: upwards only, like a window that cuts off the top.
        gamma: the logarithm of the power.
        sharpness: 1 reaches from a 3 x 3 blur to a sharp kernel.
        noise: its deviation, as a share of the grey range.
        flip: mirror left and right.
        reverse: reverse the slice order, which image stacks leave unknown.
    """

    rotation: float = 10
    zoom: float = 0.21
    shift: float = 0.05
    brightness: float = 0.1
    contrast: float = 0.25
    gamma: float = 0.35
    sharpness: float = 1
    noise: float = 0.04
    flip: bool = True
    reverse: bool = True

    def __call__(self, batch: Batch) -> Batch:
        draws = (torch.rand(len(batch.lengths), 13) * 2 - 1).repeat_interleave(batch.lengths, dim=0)
        order = torch.arange(len(draws))
        if self.reverse:
            mirror = (2 * batch.lengths.cumsum(0) - batch.lengths - 1).repeat_interleave(batch.lengths)
            order = torch.where(draws[:, 12] < 0, mirror - order, order)
        draws, order = draws.to(batch.slices.device), order.to(batch.slices.device)
        parts = [
            self._regraded(self._moved(batch.slices[rows], draws[rows, :7]), draws[rows, 7:12])
            for rows in order.split(SLICES_AT_ONCE)
        ]
        return batch._replace(slices=torch.cat(parts))

    def _moved(self, slices: Tensor, draws: Tensor) -> Tensor:
        side, moves = draws[:, 5], draws[:, 6] > 0  # resampling blurs, so half of the scans are only mirrored
        turn, near, aspect, right, down = (draws[:, :5] * moves[:, None]).unbind(dim=1)
        angle = turn * math.radians(self.rotation)
        scale = 1 + (2 * near - moves.float()) * self.zoom / 3
        wide, tall = scale * (1 + aspect * self.zoom / 3), scale * (1 - aspect * self.zoom / 3)
        if self.flip:
            wide = wide.copysign(side)
        rows = [wide * angle.cos(), -tall * angle.sin(), right * 2 * self.shift]
        rows += [wide * angle.sin(), tall * angle.cos(), down * 2 * self.shift]
        grid = functional.affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), list(slices.shape), align_corners=False)
        return functional.grid_sample(slices / 255, grid, padding_mode="border", align_corners=False)

    def _regraded(self, grey: Tensor, draws: Tensor) -> Tensor:
        sharp, noisy, curve, light, steep = draws[..., None, None, None].unbind(dim=1)
        blurred = functional.avg_pool2d(grey, 3, stride=1, padding=1, count_include_pad=False)
        grey = grey + (sharp + 0.5 * sharp.relu()) * self.sharpness * (grey - blurred)
        grey = grey + torch.randn_like(grey) * (noisy.relu() * self.noise) * (grey < 0.98)
        grey = 1 - (1 - grey.clamp(0, 1) ** (curve * self.gamma).exp()) * (1 - light * self.brightness)
        return (grey * (255 + 255 * steep.relu() * self.contrast)).round_().clamp_(0, 255).to(torch.uint8)
