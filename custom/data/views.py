"""The two views of each slice that momentum contrast must match, for a whole batch on the training device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _placed(sides: Tensor, within: Tensor | None = None) -> Tensor:
    start, room = (0, 1) if within is None else within.unbind(dim=1)
    return torch.stack([start + torch.rand_like(sides) * (room - sides), sides], dim=1)


# Each relation draws two sets of boxes [N, (start, side), (x, y)], as shares of the slice.


def global_local(count: int) -> tuple[Tensor, Tensor]:
    outer = _placed(_uniform(0.8, 1, count, 2))
    return outer, _placed(_uniform(0.45, 0.75, count, 2), within=outer)


def adjacent(count: int) -> tuple[Tensor, Tensor]:
    shared, cut = _placed(_uniform(0.5, 0.8, count, 2)), _uniform(0.4, 0.6, count, 1)
    before, after = cut * _uniform(0.8, 1, count, 1), (1 - cut) * _uniform(0.8, 1, count, 1)
    across = functional.one_hot(torch.randint(2, [count]), 2).bool()[:, None]
    first, second = torch.stack([cut - before, before], dim=1), torch.stack([cut, after], dim=1)
    return first.where(across, shared), second.where(across, shared)


def overlapping(count: int) -> tuple[Tensor, Tensor]:
    sides = _uniform(0.55, 0.8, count, 2)  # equal boxes over half the slice wide must meet, and cannot nest
    return _placed(sides), _placed(sides)


RELATIONS: dict[str, Callable[[int], tuple[Tensor, Tensor]]] = {
    relation.__name__: relation for relation in (global_local, adjacent, overlapping)
}


@dataclass
class ContrastiveViews:
    """Each slice draws one crop relation. Each view then draws a random flip or an intensity distortion.

    Args:
        augment: False makes both views the slice itself.
        resize: False leaves each crop at its own scale, on black.
        distortion: the largest change of brightness and of contrast, as a share.
    """

    relations: Sequence[str] = tuple(RELATIONS)
    augment: bool = True
    resize: bool = True
    distortion: float = 0.4

    def __call__(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [N, 1, H, W] to two of the same."""
        if not self.augment:
            return slices, slices
        first, second = self.boxes(len(slices))
        return self.render(slices, first), self.render(slices, second)

    def boxes(self, count: int) -> tuple[Tensor, Tensor]:
        drawn = torch.stack([torch.stack(RELATIONS[name](count)) for name in self.relations])
        relation, side, rows = torch.randint(len(drawn), [count]), torch.randint(2, [count]), torch.arange(count)
        return drawn[relation, side, rows], drawn[relation, 1 - side, rows]

    def render(self, slices: Tensor, boxes: Tensor) -> Tensor:
        count, size = len(slices), slices.shape[-1]
        distorted = torch.rand(count, 1, 1) < 0.5
        flipped = ~distorted & (torch.rand(count, 1, 1) < 0.5)
        light, steep = 1 + distorted * _uniform(-self.distortion, self.distortion, 2, count, 1, 1)
        across, down = self._sampling(boxes.to(slices.device), size).unbind(dim=1)
        across = across.flip(1).where(flipped.to(slices.device), across)
        # Crops are upright, so two matrix products do what grid_sample would, several times as fast.
        views = (down @ slices[:, 0].float() @ across.mT).mul_(light.to(down)).clamp_(max=255)
        views = torch.lerp(views.mean(dim=(1, 2), keepdim=True), views, steep.to(down))
        return views.round_().clamp_(0, 255).to(torch.uint8)[:, None]

    def _sampling(self, boxes: Tensor, size: int) -> Tensor:
        """Bilinear weights [N, (x, y), output pixel, input pixel]."""
        start, side = boxes[..., None].unbind(dim=1)
        pixels = torch.arange(size, device=boxes.device)
        offsets = (pixels + 0.5) / size - 0.5
        places = (start + side / 2 + offsets * (side if self.resize else 1)) * size - 0.5
        weights = (places.clamp(0, size - 1)[..., None] - pixels).abs_().neg_().add_(1).relu_()
        return weights if self.resize else weights * (offsets.abs() <= side / 2)[..., None]
