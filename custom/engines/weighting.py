"""The source weights c, and the rule that moves them."""

import torch
from torch import Tensor, nn


class LearnedWeights(nn.Module):
    """Projected gradient descent on one weight in [0, 1] per source example: the paper's Eq. 10.

    The hypergradient scales with two learning rates and λ, so it is divided by its running root mean
    square. That scale is shared, which keeps examples comparable; only the batch's weights move.

    Args:
        rate: how far a typical hypergradient moves a weight.
    """

    values: Tensor
    mean_square: Tensor

    def __init__(self, count: int, rate: float = 0.05, start: float = 0.5, memory: float = 0.9) -> None:
        super().__init__()
        self.rate, self.memory = rate, memory
        self.register_buffer("values", torch.full([count], start))
        self.register_buffer("mean_square", torch.zeros([], dtype=torch.float64))

    def forward(self, rows: Tensor) -> Tensor:
        return self.values[rows]

    def update(self, rows: Tensor, hypergradient: Tensor) -> None:
        square = hypergradient.double().square().mean()
        self.mean_square = torch.where(self.mean_square > 0, square.lerp(self.mean_square, self.memory), square)
        step = self.rate * hypergradient.double() / self.mean_square.sqrt().clamp_min(1e-150)
        self.values[rows] = (self.values[rows] - step).clamp(0, 1).to(self.values)


class OnlineWeights(LearnedWeights):
    """OML (Ren et al. 2018): a step uses only the examples that help it, by how much they do.

    `values` are for the record: the share of an example's steps in which it helped, from `start`.
    """

    def forward(self, rows: Tensor) -> Tensor:
        return self.values[rows] if self.rate == 0 else self.latest

    def update(self, rows: Tensor, hypergradient: Tensor) -> None:
        helps = (-hypergradient).relu()
        self.latest = helps / helps.mean().clamp_min(1e-30)
        self.values[rows] = self.values[rows].lerp((helps > 0).to(self.values), self.rate)
