"""Heads that are fitted to a few labelled scans."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from custom.networks.scan_head import Head, highest, padded, weighted_mean

# Distances between unit vectors are at most 2, too little for a softmax to become sure.
RADIUS = 10.0


def embedded(scans: Tensor, centre: Tensor, radius: float = RADIUS) -> Tensor:
    """All CT slices look alike to an encoder, so what they share is taken away."""
    return radius * normalize(scans - centre)


def class_means(values: Tensor, labels: Tensor) -> Tensor:
    members = one_hot(labels).to(values)
    return members.T @ values / members.sum(dim=0)[:, None]


def prototypes_of(support: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The centre [D], and each class's mean embedding [classes, D] (Eq. 8)."""
    centre = class_means(support, labels).mean(dim=0)
    return centre, class_means(embedded(support, centre), labels)


def prototype_scores(queries: Tensor, centre: Tensor, prototypes: Tensor) -> Tensor:
    """Minus the Euclidean distances, [B, classes] (Eq. 9)."""
    return -(embedded(queries, centre)[:, None] - prototypes).norm(p=2, dim=2)


class FewShotHead(Head):
    """`fit`, `scores` and `episode_loss` take scan features [B, D], which `pooled` gives."""

    centre: Tensor
    lesion_direction: Tensor
    needs_queries: bool

    def __init__(self, width: int, top_slices: int) -> None:
        super().__init__()
        self.top_slices = top_slices
        self.register_buffer("lesion_direction", torch.zeros(width))
        self.register_buffer("centre", torch.zeros(width))

    def classify(self, sequences: Tensor, real: Tensor) -> Tensor:
        return self.scores(self._pool(sequences, real))

    def pooled(self, features: Tensor, lengths: Tensor) -> Tensor:
        return self._pool(*padded(features, lengths))

    def _pool(self, slices: Tensor, real: Tensor) -> Tensor:
        """The mean of each scan's `top_slices` furthest along `lesion_direction`; with none of either, of all."""
        if self.top_slices > 0 and bool(self.lesion_direction.any()):
            real = highest(slices @ self.lesion_direction, real, self.top_slices)
        return weighted_mean(slices, real)

    def find_lesion_direction(self, scans: list[Tensor], diseased: Tensor) -> None:
        """From each scan's slice features. Healthy slices shorten the difference of the means, but do not turn it."""
        means = class_means(torch.stack([scan.mean(dim=0) for scan in scans]), diseased.long())
        variance = torch.stack([scan.var(dim=0, correction=0) for scan in scans]).mean(dim=0)
        self.lesion_direction = (means[1] - means[0]) / (variance + 0.1 * variance.mean() + 1e-12)

    def fit(self, support: Tensor, labels: Tensor) -> None:
        raise NotImplementedError

    def scores(self, scans: Tensor) -> Tensor:
        raise NotImplementedError

    def episode_loss(self, scans: Tensor, labels: Tensor, support_size: int) -> Tensor:
        """The support comes first, and the queries follow."""
        raise NotImplementedError


class PrototypeHead(FewShotHead):
    """A prototypical network (Snell et al. 2017)."""

    prototypes: Tensor
    needs_queries = True

    def __init__(self, width: int, classes: int, top_slices: int = 0) -> None:
        super().__init__(width, top_slices)
        self.register_buffer("prototypes", torch.zeros(classes, width))

    def fit(self, support: Tensor, labels: Tensor) -> None:
        self.centre, self.prototypes = prototypes_of(support, labels)

    def scores(self, scans: Tensor) -> Tensor:
        return prototype_scores(scans, self.centre, self.prototypes)

    def episode_loss(self, scans: Tensor, labels: Tensor, support_size: int) -> Tensor:
        ways = labels.unique(return_inverse=True)[1]
        scores = prototype_scores(scans[support_size:], *prototypes_of(scans[:support_size], ways[:support_size]))
        return nn.functional.cross_entropy(scores, ways[support_size:])


class LinearHead(FewShotHead):
    """Logistic regression. To fine-tuning, an episode is an ordinary labelled batch."""

    needs_queries = False

    def __init__(self, width: int, classes: int, top_slices: int = 0) -> None:
        super().__init__(width, top_slices)
        self.linear = nn.Linear(width, classes)

    @torch.no_grad()
    def fit(self, support: Tensor, labels: Tensor) -> None:
        from sklearn.linear_model import LogisticRegression  # slow to import, and scoring does not need it

        self.centre = class_means(support, labels).mean(dim=0)
        fitted = LogisticRegression(alpha=20, class_weight="balanced", max_iter=1000)
        fitted.fit(embedded(support, self.centre).cpu().numpy(), labels.cpu().numpy())
        for parameter, values in ((self.linear.weight, fitted.coef_), (self.linear.bias, fitted.intercept_)):
            parameter.zero_()[-len(values) :] = torch.from_numpy(values)  # two classes get one row

    def scores(self, scans: Tensor) -> Tensor:
        return self.linear(embedded(scans, self.centre))

    def episode_loss(self, scans: Tensor, labels: Tensor, support_size: int) -> Tensor:
        return nn.functional.cross_entropy(self.linear(embedded(scans, scans.mean(dim=0))), labels)


HEADS = {"prototypes": PrototypeHead, "linear": LinearHead}
