"""From the features of a scan's slices to its class."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


def padded(features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Slice features [N, D] of scans laid end to end to [B, S, D], and which of those slices are real, [B, S]."""
    sizes: list[int] = lengths.tolist()
    sequences = pad_sequence(list(features.split(sizes)), batch_first=True)
    return sequences, torch.arange(sequences.shape[1], device=features.device) < lengths.to(features.device)[:, None]


def highest(scores: Tensor, real: Tensor, count: int) -> Tensor:
    """Which of the `real` slices are among their scan's `count` with the highest `scores`, [B, S]."""
    ranks = scores.masked_fill(~real, -torch.inf).argsort(dim=1, descending=True).argsort(dim=1)
    return real & (ranks < count)


def weighted_mean(sequences: Tensor, weights: Tensor) -> Tensor:
    """[B, S, D] and [B, S] to [B, D]."""
    weights = weights.to(sequences.dtype)[..., None]
    return (sequences * weights).sum(dim=1) / weights.sum(dim=1)


class Head(nn.Module):
    @torch.jit.unused
    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Slice features [N, D] of scans laid end to end, and their lengths [B], to logits [B, classes]."""
        return self.classify(*padded(features, lengths))

    def classify(self, sequences: Tensor, real: Tensor) -> Tensor:
        """From what `padded` gives. Exports use it, so it must compile, and take no size as a Python number."""
        raise NotImplementedError


class ScanHead(Head):
    """With a `normal` class and `top_slices`, it asks two questions.

    Is the scan diseased? The `finder` scores each slice alone, and the highest scores decide, however many slices are
    healthy. Which disease? That is pooled from the slices that look diseased. The normal class's logit is its log odds.
    """

    centre: Tensor
    spread: Tensor

    def __init__(
        self, width: int, classes: int, pooling: str, hidden_size: int, dropout: float, normal: int, top_slices: int
    ) -> None:
        super().__init__()
        self.width, self.normal, self.top_slices = width, normal, top_slices
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.finder = nn.Linear(width, 1) if top_slices else None
        self.lstm = nn.LSTM(width, hidden_size, batch_first=True) if pooling == "lstm" else None
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(width if self.lstm is None else hidden_size, classes - bool(top_slices))
        if self.finder is not None:  # few steps follow, and would not undo a larger random start
            nn.init.normal_(self.finder.weight, std=1e-3)
            nn.init.normal_(self.linear.weight, std=1e-3)

    def standardise_like(self, features: Tensor) -> None:
        """All CT slices look alike to a fresh encoder; without centring, what they share drowns what differs."""
        deviation = features.std(dim=0, correction=0)
        self.centre.copy_(features.mean(dim=0))
        self.spread.copy_(deviation + 0.1 * deviation.mean() + 1e-6)

    def classify(self, sequences: Tensor, real: Tensor) -> Tensor:
        states, shares, diseased = self.read(sequences, real)
        logits = self.linear(self.dropout(weighted_mean(states, shares)))
        if diseased is None:
            return logits
        kinds = logits.log_softmax(dim=1)
        return torch.cat([kinds[:, : self.normal], -diseased, kinds[:, self.normal :]], dim=1)

    def read(self, sequences: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """What `linear` gets of each slice, [B, S, D]; their shares, [B, S]; and the finder's log odds, [B, 1]."""
        # Layer norm keeps the scale steady while the encoder drifts from where the features were standardised.
        slices = nn.functional.layer_norm((sequences - self.centre) / self.spread, [self.width])
        states = slices if self.lstm is None else self.lstm(slices)[0]  # forwards only, so padding reaches no slice
        if self.finder is None:
            return states, real.to(states.dtype) / real.sum(dim=1, keepdim=True), None
        scores = self.finder(self.dropout(slices))
        suspicion = nn.functional.logsigmoid(scores[..., 0].detach()).masked_fill(~real, -torch.inf).softmax(dim=1)
        return states, suspicion, weighted_mean(scores, highest(scores[..., 0], real, self.top_slices))

    def named(self, by_class: Tensor) -> Tensor:
        """The columns of [B, classes] that `linear` answers for."""
        if self.finder is None:
            return by_class
        return torch.cat([by_class[:, : self.normal], by_class[:, self.normal + 1 :]], dim=1)
