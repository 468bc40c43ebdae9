"""The gradient of the validation loss with respect to the source weights: the paper's Eq. 11.

With θ the source encoder, φ the target encoder, T the transfer term and ℓ the source examples' losses:

    v = ∇φ' L_val
    w = the derivative of ∇θ' T along v, at φ           (Eq. 12)
    ∂L_val/∂c = η_s η_t × the derivative of ℓ along w, at θ     (Eq. 13)

The encoders meet only in their features, so each derivative needs an encoder's features and a small
function of them, never a second-order graph through a network.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import grad

from custom.engines.compute import Parameters, Pass

Coupling = Callable[[Tensor, Tensor], Tensor]
ExampleLosses = Callable[[Tensor], Tensor]


class Hypergradient(ABC):
    @abstractmethod
    def through_transfer(self, target: Pass, v: Parameters, source_features: Tensor, coupling: Coupling) -> Tensor:
        """The derivative along `v` of ∂coupling/∂source_features, [N, D_source]."""

    @abstractmethod
    def through_source(self, source: Pass, w: Parameters, losses_of: ExampleLosses, lengths: Tensor) -> Tensor:
        """The derivative along `w` of each source example's loss, [B]; example i has `lengths[i]` slices."""


class ExactHypergradient(Hypergradient):
    """One forward-mode pass through each encoder."""

    def through_transfer(self, target: Pass, v: Parameters, source_features: Tensor, coupling: Coupling) -> Tensor:
        motion = target.tangent(v)
        by_source, by_target = _leaf(source_features), _leaf(target.features)
        (slope,) = grad(coupling(by_source, by_target), by_target, create_graph=True)
        return grad(slope, by_source, motion)[0]

    def through_source(self, source: Pass, w: Parameters, losses_of: ExampleLosses, lengths: Tensor) -> Tensor:
        motion = source.tangent(w)
        features = _leaf(source.features)
        (slope,) = grad(losses_of(features).sum(), features)  # each slice belongs to one example's loss
        return torch.stack([own.sum() for own in (slope * motion).split(lengths.tolist())])


class FiniteDifferences(Hypergradient):
    """The paper's central differences, after DARTS (Liu et al. 2019): the parameters move `radius` each way."""

    def __init__(self, radius: float = 0.01) -> None:
        self.radius = radius

    def through_transfer(self, target: Pass, v: Parameters, source_features: Tensor, coupling: Coupling) -> Tensor:
        by_source = _leaf(source_features)
        return self._difference(target, v, lambda by_target: grad(coupling(by_source, by_target), by_source)[0])

    def through_source(self, source: Pass, w: Parameters, losses_of: ExampleLosses, lengths: Tensor) -> Tensor:
        return self._difference(source, w, losses_of)

    def _difference(self, at: Pass, direction: Parameters, outcome: Callable[[Tensor], Tensor]) -> Tensor:
        length = torch.nn.utils.get_total_norm(list(direction.values())).clamp_min(1e-30)
        step = {name: value / length * self.radius for name, value in direction.items()}
        ahead, behind = (
            outcome(at.moved_to({name: at.point[name].detach() + sign * step[name] for name in step}))
            for sign in (1, -1)
        )
        return (ahead - behind) * (length / (2 * self.radius))


def _leaf(features: Tensor) -> Tensor:
    return features.detach().requires_grad_()
