"""The classifier: an encoder on each slice, then a head over the scan."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from custom.networks.encoder import SliceEncoder
from custom.networks.few_shot_heads import HEADS


class ScanHead(nn.Module):
    """Slice features [N, width] of scans laid end to end, and their lengths [B], to logits [B, classes]."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int, classes: int, pooling: str, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.lstm = nn.LSTM(width, hidden_size, batch_first=True) if pooling == "lstm" else None
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(width if self.lstm is None else hidden_size, classes)

    def standardise_like(self, features: Tensor) -> None:
        """All CT slices look alike to a fresh encoder; without centring, what they share drowns what differs."""
        deviation = features.std(dim=0, correction=0)
        self.centre.copy_(features.mean(dim=0))
        self.spread.copy_(deviation + 0.1 * deviation.mean() + 1e-6)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        sizes: list[int] = lengths.tolist()
        # Layer norm keeps the scale steady while the encoder drifts from where the features were standardised.
        standard = nn.functional.layer_norm((features - self.centre) / self.spread, [features.shape[1]])
        sequences = pad_sequence(list(standard.split(sizes)), batch_first=True)
        if self.lstm is not None:
            sequences = self.lstm(sequences)[0]  # it runs forwards only, so padding reaches no real slice
        real = (torch.arange(sequences.shape[1]) < lengths[:, None]).to(sequences)[..., None]
        return self.linear(self.dropout((sequences * real).sum(dim=1) / real.sum(dim=1)))


class ScanClassifier(nn.Module):
    """The paper's target model with `pooling="lstm"`; its 2D source model with `"mean"` over one slice.

    Args:
        few_shot_head: "prototypes" or "linear", in place of the head that the other arguments describe.
    """

    def __init__(
        self,
        encoder: SliceEncoder,
        classes: int,
        pooling: str = "lstm",
        hidden_size: int = 128,
        dropout: float = 0.3,
        few_shot_head: str | None = None,
    ) -> None:
        super().__init__()
        if pooling not in ("lstm", "mean"):
            raise ValueError(f"pooling must be 'lstm' or 'mean', not {pooling!r}")
        self.encoder = encoder
        self.settings: dict[str, Any] = {"backbone": encoder.name, "classes": classes}
        if few_shot_head is None:
            self.head: Any = ScanHead(encoder.width, classes, pooling, hidden_size, dropout)
            self.settings |= {"pooling": pooling, "hidden_size": hidden_size}
        else:
            self.head = HEADS[few_shot_head](encoder.width, classes)
            self.settings |= {"few_shot_head": few_shot_head}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "ScanClassifier":
        """An untrained network of the shape that `settings` records."""
        arguments = dict(settings)
        return cls(SliceEncoder(arguments.pop("backbone"), pretrained=False), **arguments)

    def forward(self, scans: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Scans [B, 1, S, H, W] in [0, 1], padded at the end beyond `lengths` [B], to logits [B, classes]."""
        if lengths is None:
            lengths = torch.full([scans.shape[0]], scans.shape[2])
        lengths = lengths.cpu()
        real = torch.arange(scans.shape[2]) < lengths[:, None]
        return self.head(self.encoder(scans.transpose(1, 2)[real]), lengths)
