"""What all methods that learn from a source set share."""

from typing import Any

from torch import Tensor

from custom import processes
from custom.data.batches import Batch
from custom.engines.hypergradient import Hypergradient
from custom.engines.learner import Learner
from custom.engines.target_trainer import TargetTrainer
from custom.engines.weighting import LearnedWeights


class SourceTrainer(TargetTrainer):
    """The weights learn in the steps that bring a validation batch.

    Args:
        weights: gives the weights of source rows when called, and has `update(rows, hypergradient)`.
        transfer_weight: λ.
        common: the arguments of `TargetTrainer`.
    """

    def __init__(
        self,
        source: Learner,
        weights: LearnedWeights,
        transfer_weight: float,
        hypergradient: Hypergradient,
        **common: Any,
    ) -> None:
        self.source, self.weights = source, weights.to(source.class_weights.device)
        self.transfer_weight, self.hypergradient = transfer_weight, hypergradient
        super().__init__(**common)

    def learners(self) -> dict[str, Learner]:
        return {"source": self.source, **super().learners()}  # last, so that a shared head is the target's

    def weighted_loss(self, features: Tensor, examples: Batch) -> Tensor:
        return (self.weights(examples.rows) * self.source.losses(features, examples)).mean()

    def update_weights(self, examples: Batch, hypergradient: Tensor) -> None:
        processes.average([hypergradient])  # GPUs may round differently, and the weights must not drift apart
        self.weights.update(examples.rows, hypergradient)

    def validation_loss(self, held_out: Batch) -> Tensor:
        features = self.compute.encode_together(self.target.network.encoder, held_out.slices)
        return self.target.losses(features, held_out, dropout=False).mean()
