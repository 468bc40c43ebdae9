"""The transfer losses that the paper holds CDRS against."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from custom.losses.encodings import Encodings


class EmbeddingDistance(nn.Module):
    """RegE: the mean squared difference between the two encoders' features of the target slices."""

    def forward(self, by_source_encoder: Encodings, by_target_encoder: Encodings) -> Tensor:
        return functional.mse_loss(by_target_encoder.target, by_source_encoder.target)


class PseudoLabels(nn.Module):
    """PL: the cross-entropy of the target model's answers for target slices against the source model's."""

    def forward(self, by_source_encoder: Encodings, by_target_encoder: Encodings) -> Tensor:
        assert by_source_encoder.classify and by_target_encoder.classify
        taught = by_source_encoder.classify(by_source_encoder.target).exp()
        return -(taught * by_target_encoder.classify(by_target_encoder.target)).sum(dim=1).mean()


class PairwiseSimilarity(nn.Module):
    """PS: the target encoder predicts whether the source encoder finds two images alike.

    The labels are soft, or no hypergradient would pass through them.
    """

    def forward(self, by_source_encoder: Encodings, by_target_encoder: Encodings) -> Tensor:
        a, b = _likeness(by_source_encoder), _likeness(by_target_encoder)
        return (functional.softplus(b) - a.sigmoid() * b).mean()


def _likeness(encodings: Encodings, temperature: float = 0.1) -> Tensor:
    """Log odds for each pair of images. Without centring, all CT slices would be alike."""
    features = torch.cat([encodings.target, encodings.source])
    directions = functional.normalize(features - features.mean(dim=0), dim=1)
    return (directions @ directions.T)[tuple(torch.triu_indices(len(features), len(features), 1))] / temperature
