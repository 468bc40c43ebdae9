"""Cross-domain relative similarity (CDRS): the paper's ranking loss, Eq. 4."""

import torch
from torch import Tensor, nn

from custom.losses.encodings import Encodings


def distance_to_source(encodings: Encodings) -> Tensor:
    """e(x, D_s; E): each target slice's L2 distance to its nearest source image, [N]."""
    with torch.no_grad():
        nearest = torch.cdist(encodings.target, encodings.source).argmin(dim=1)
    # A product with one-hot rows, unlike indexing, adds up its gradient in a fixed order.
    chosen = nn.functional.one_hot(nearest, len(encodings.source)).to(encodings.source) @ encodings.source
    # The floor gives duplicate images, at distance zero, a derivative.
    return (encodings.target - chosen).square().sum(dim=1).clamp_min(1e-12).sqrt()


class CDRSLoss(nn.Module):
    """The mean, over pairs of target slices, of a hinge on the two encoders ranking the pair differently."""

    def forward(self, by_source_encoder: Encodings, by_target_encoder: Encodings) -> Tensor:
        a, b = distance_to_source(by_source_encoder), distance_to_source(by_target_encoder)
        hinge = torch.relu(-(a[:, None] - a) * (b[:, None] - b))
        return hinge.sum() / max(len(a) * (len(a) - 1), 1)
