"""Three-level optimisation: learn a weight for each source example from the target's validation loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import grad

from custom.data.batches import Batch
from custom.engines.compute import Parameters
from custom.engines.hypergradient import Hypergradient, Pass
from custom.engines.learner import Learner, snapshot, trainable
from custom.engines.target_trainer import TargetTrainer
from custom.engines.weighting import LearnedWeights
from custom.losses import Encodings


class ThreeLevelTrainer(TargetTrainer):
    """Each iteration takes one step of each of the paper's three stages.

    Args:
        weights: gives the weights of source rows when called, and has `update(rows, hypergradient)`.
        transfer: a loss from `custom.losses`.
        transfer_weight: λ.
        ranked_slices: the most target slices, and the most source slices, that the transfer loss sees in a step.
        common: the arguments of `TargetTrainer`.
    """

    def __init__(
        self,
        source: Learner,
        weights: LearnedWeights,
        transfer: Callable[[Encodings, Encodings], Tensor],
        transfer_weight: float,
        hypergradient: Hypergradient,
        ranked_slices: int,
        **common: Any,
    ) -> None:
        self.source, self.weights = source, weights.to(source.class_weights.device)
        self.transfer, self.transfer_weight = transfer, transfer_weight
        self.hypergradient, self.ranked_slices = hypergradient, ranked_slices
        super().__init__(**common)

    def learners(self) -> dict[str, Learner]:
        return {**super().learners(), "source": self.source}

    def resumable_parts(self) -> dict[str, Any]:
        return {**super().resumable_parts(), "source_weights": self.weights}

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        examples, scans = self.augmentation(batches["source"]), self.augmentation(self.lesions(batches["target"]))
        held_out, encode = batches["validation"], self.compute.encode
        source_encoder, target_encoder = self.source.network.encoder, self.target.network.encoder

        # Stage I (Eq. 5, 6): θ → θ' on the weighted source losses.
        features = encode(source_encoder, examples.slices)
        at_theta = Pass(source_encoder, snapshot(source_encoder), examples.slices, features.detach())
        source_losses_at_theta = self.source.replayable_losses(examples)
        source_loss = (self.weights(examples.rows) * self.source.losses(features, examples)).mean()
        self.source.descend(source_loss)

        # Stage II (Eq. 7 to 9): φ → φ' on the labels, and on how θ' ranks N target slices against M source images.
        (ranked, others), anchors = self._draw(scans.slices), examples.slices[self._draw(examples.slices)[0]]
        compared, counts = torch.cat([scans.slices[ranked], anchors]), [len(ranked), len(anchors)]

        def coupling(by_source: Tensor, by_target: Tensor) -> Tensor:
            return self.transfer(Encodings(*by_source.split(counts)), Encodings(*by_target.split(counts)))

        by_source, by_target = encode(source_encoder, compared), encode(target_encoder, compared)  # [N + M, D]
        of_scans = by_target[: len(ranked)]
        if len(others):
            of_scans = torch.cat([of_scans, encode(target_encoder, scans.slices[others])])
        of_scans = of_scans[torch.cat([ranked, others]).argsort()]
        at_phi = Pass(target_encoder, snapshot(target_encoder), compared, by_target.detach())
        transfer_loss = coupling(by_source.detach(), by_target)
        target_loss = self.target.losses(of_scans, scans).mean() + self.transfer_weight * transfer_loss
        self.target.descend(target_loss)

        # Stage III (Eq. 10 to 13): c descends the validation loss at φ'.
        validation_loss = self.target.losses(encode(target_encoder, held_out.slices), held_out, dropout=False).mean()
        v = _gradient(validation_loss, target_encoder)
        w = _gradient(by_source, source_encoder, self.hypergradient.through_transfer(at_phi, v, by_source, coupling))
        slopes = self.hypergradient.through_source(at_theta, w, source_losses_at_theta, examples.lengths)  # [B]
        scale = self.source.learning_rate * self.target.learning_rate * self.transfer_weight / len(slopes)
        self.weights.update(examples.rows, scale * slopes)

        return {
            "loss/source": source_loss,
            "loss/target": target_loss,
            "loss/transfer": transfer_loss,
        }

    def _draw(self, slices: Tensor) -> tuple[Tensor, Tensor]:
        """Rows for the transfer loss, and the rest: none, or enough to have batch statistics of their own."""
        if len(slices) <= self.ranked_slices:
            return torch.arange(len(slices)), torch.arange(0)
        order, count = torch.randperm(len(slices)), min(self.ranked_slices, len(slices) // 2)
        return order[:count], order[count:]


def _gradient(output: Tensor, module: nn.Module, cotangent: Tensor | None = None) -> Parameters:
    parameters = trainable(module)
    return dict(zip(parameters, grad(output, [*parameters.values()], cotangent, materialize_grads=True), strict=True))
