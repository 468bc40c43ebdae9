"""Paint opacities into healthy slices, so that the network must look at the lung and not at whose lung it is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from custom.data.batches import SOME_DISEASE, Batch

RADII = (1 / 26, 1 / 6)  # shares of the slice
OPACITIES = (0.25, 0.85)  # shares of the way from lung to tissue
LEAST_VISIBLE = 5e-4  # mean grey added, as a share of white


@dataclass
class PaintedLesions:
    """Adds pairs of slices to a batch, each as a scan of its own: one as it is, one painted and `SOME_DISEASE`.

    Args:
        normal: the index of the healthy class.
        share: pairs for each scan of the batch.
    """

    normal: int
    share: float

    def __call__(self, batch: Batch) -> Batch:
        count = math.ceil(self.share * len(batch.lengths))
        owners = torch.repeat_interleave(batch.lengths).to(batch.labels.device)
        healthy, aerated = batch.labels[owners] == self.normal, 255 - batch.slices[:, 0, ::4, ::4].float().mean((1, 2))
        chosen = torch.multinomial(aerated.sqrt() * healthy + 1e-6, count, replacement=True)
        plain, scans = batch.slices[chosen], owners[chosen]
        before = plain / 255
        added = (1 - before) * _opacity(before)
        unchanged = healthy[chosen] & (added.mean(dim=(1, 2, 3)) < LEAST_VISIBLE)
        return Batch(
            torch.cat([batch.slices, plain, ((before + added) * 255).round().to(torch.uint8)]),
            torch.cat([batch.lengths, batch.lengths.new_ones(2 * count)]),
            torch.cat([batch.labels, batch.labels[scans], torch.where(unchanged, self.normal, SOME_DISEASE)]),
            torch.cat([batch.rows, batch.rows[scans].repeat(2)]),
        )


def _opacity(slices: Tensor) -> Tensor:
    """One patch a slice, [N, 1, H, W]. It is ragged and mottled, since a smooth one looks like the diaphragm's dome."""
    count, size = len(slices), slices.shape[-1]

    def uniform(low: float, high: float) -> Tensor:
        return slices.new_empty(count, 1, 1, 1).uniform_(low, high)

    def mottling(cells: int) -> Tensor:
        return functional.interpolate(slices.new_empty(count, 1, cells, cells).normal_(), size, mode="bicubic")

    darkness = functional.adaptive_avg_pool2d(1 - slices, 16).flatten(1)
    cell = torch.multinomial(darkness + 1e-12, 1).view(-1, 1, 1, 1)
    places = torch.linspace(0, 1, size, device=slices.device)
    down, across = places[:, None] - (cell // 16 + uniform(0, 1)) / 16, places - (cell % 16 + uniform(0, 1)) / 16
    distance = torch.hypot(down * uniform(0.7, 1.4), across * uniform(0.7, 1.4)) / uniform(*map(math.log, RADII)).exp()
    roughness = uniform(0.15, 0.4)
    patch = ((1 - distance + roughness * mottling(16)) * uniform(0.4, 2.5).exp() + 0.5).clamp(0, 1)
    return patch * (uniform(*OPACITIES) * (1 + roughness * mottling(48))).clamp(0, 1)
