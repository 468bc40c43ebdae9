"""From a head's logits to calibrated log probabilities."""

import torch
from torch import Tensor


def two_questions(logits: Tensor, normal: int) -> tuple[Tensor, Tensor]:
    """The logits of the diseases, and those of health and of any disease."""
    kinds = torch.cat([logits[..., :normal], logits[..., normal + 1 :]], dim=-1)
    return kinds, torch.stack([logits[..., normal], kinds.logsumexp(dim=-1)], dim=-1)


def scaled(logits: Tensor, sharpness: float, normal: int | None, normal_sharpness: float, shift: float) -> Tensor:
    """[..., classes] to the same. `Calibration` says what the numbers mean."""
    if normal is None:
        return (sharpness * logits).log_softmax(dim=-1)
    kinds, health = two_questions(logits, normal)
    healthy, diseased = (normal_sharpness * health).split(1, dim=-1)
    health = torch.cat([healthy + shift, diseased], dim=-1).log_softmax(dim=-1)
    kinds = (sharpness * kinds).log_softmax(dim=-1) + health[..., 1:]
    return torch.cat([kinds[..., :normal], health[..., :1], kinds[..., normal:]], dim=-1)
