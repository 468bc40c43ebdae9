"""Three-level optimisation: learn a weight for each source example from the target's validation loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from custom.data.batches import Batch
from custom.engines.compute import Parameters, trainable
from custom.engines.learner import gradient, snapshot
from custom.engines.source_trainer import SourceTrainer
from custom.losses import Encodings

PullBack = Callable[[Parameters], Parameters]


class ThreeLevelTrainer(SourceTrainer):
    """Each iteration takes one step of each of the paper's three stages.

    Args:
        transfer: a loss from `custom.losses`.
        ranked_slices: the most target slices, and the most source slices, that the transfer loss sees in a step.
        meanings: bool [source classes, target classes], from the label map.
        common: the arguments of `SourceTrainer`.
    """

    def __init__(
        self,
        transfer: Callable[[Encodings, Encodings], Tensor],
        ranked_slices: int,
        meanings: Tensor,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.transfer, self.ranked_slices = transfer, ranked_slices
        self.meanings = meanings.to(self.compute.device)

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        examples, scans = self.augmentation(batches["source"]), self.target_scans(batches)
        source_loss, through_source = self.stage_one(examples)
        losses, through_transfer = self.stage_two(scans, examples)
        if "validation" in batches:
            # Stage III (Eq. 10 to 13): c descends the validation loss at φ'.
            v = gradient(self.validation_loss(batches["validation"]), self.target.network.encoder)
            slopes = through_source(through_transfer(v))  # [B]
            scale = self.source.learning_rate * self.target.learning_rate * self.transfer_weight / len(slopes)
            self.update_weights(examples, scale * slopes)
        return {"loss/source": source_loss, **losses}

    def stage_one(self, examples: Batch) -> tuple[Tensor, Callable[[Parameters], Tensor]]:
        """Eq. 5, 6: θ → θ' on the weighted source losses. Also gives their derivative at θ along any w."""
        at_theta = self.compute.record(self.source.network.encoder, examples.slices)
        losses_at_theta = self.source.replayable_losses(examples)
        loss = self.weighted_loss(at_theta.features, examples)
        self.source.descend(loss + self.pull_on_source(), retain_graph=True)
        return loss.detach(), lambda w: self.hypergradient.through_source(
            at_theta, w, losses_at_theta, examples.lengths
        )

    def stage_two(self, scans: Batch, examples: Batch) -> tuple[dict[str, Tensor], PullBack]:
        """Eq. 7 to 9: φ → φ' on the labels and on the transfer loss. Also gives w for any v (Eq. 12)."""
        of_scans, transfer_loss, through_transfer = self.couple(scans, examples)
        loss = self.target.losses(of_scans, scans).mean() + self.transfer_weight * transfer_loss
        self.target.descend(loss, retain_graph=True)
        return {"loss/target": loss.detach(), "loss/transfer": transfer_loss.detach()}, through_transfer

    def pull_on_source(self) -> Tensor | float:
        return 0.0

    def couple(self, scans: Batch, examples: Batch) -> tuple[Tensor, Tensor, PullBack]:
        """The scans' features, the transfer loss on N target slices and M source images, and w for any v."""
        source_encoder, target_encoder = self.source.network.encoder, self.target.network.encoder
        ranked, others = draw(len(scans.slices), self.ranked_slices)
        anchors = examples.slices[draw(len(examples.slices), self.ranked_slices)[0]]
        compared, counts = torch.cat([scans.slices[ranked], anchors]), [len(ranked), len(anchors)]
        teacher = self.source.slice_classifier(snapshot(self.source.network.head))
        head_at_phi = snapshot(self.target.network.head)

        def coupling(by_source: Tensor, by_target: Tensor, head: Parameters = head_at_phi) -> Tensor:
            (x, d), (y, e) = by_source.split(counts), by_target.split(counts)
            pupil = self.target.slice_classifier(head, self.meanings)
            return self.transfer(Encodings(x, d, teacher), Encodings(y, e, pupil))

        by_source = self.compute.encode_together(source_encoder, compared)
        at_phi = self.compute.record(target_encoder, compared)
        of_scans = at_phi.features[: len(ranked)]
        if len(others):
            of_scans = torch.cat([of_scans, self.compute.encode_together(target_encoder, scans.slices[others])])
        return (
            of_scans[torch.cat([ranked, others]).argsort()],
            coupling(by_source.detach(), at_phi.features, trainable(self.target.network.head)),
            lambda v: gradient(
                by_source, source_encoder, self.hypergradient.through_transfer(at_phi, v, by_source, coupling)
            ),
        )


def draw(count: int, most: int) -> tuple[Tensor, Tensor]:
    """Rows for the transfer loss, and the rest: none, or enough to have batch statistics of their own."""
    if count <= most:
        return torch.arange(count), torch.arange(0)
    order, drawn = torch.randperm(count), min(most, count // 2)
    return order[:drawn], order[drawn:]
