"""The contrastive loss of momentum contrast (InfoNCE)."""

import torch
from torch import Tensor, nn


class ContrastiveLoss(nn.Module):
    def __init__(self, temperature: float = 0.07) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, queries: Tensor, keys: Tensor, negatives: Tensor, own: Tensor) -> Tensor:
        """Each query's loss [N], for unit vectors: `queries` and `keys` [N, D], `negatives` [K, D].

        `own` [N, K] marks earlier keys of the query's own slice. A small set fills the queue with them, and
        they are no negatives.
        """
        positive = (queries * keys).sum(dim=1, keepdim=True)
        logits = torch.cat([positive, (queries @ negatives.T).masked_fill(own, -torch.inf)], dim=1) / self.temperature
        return -logits.log_softmax(dim=1)[:, 0]
