"""One encoder learns from the target's scans and from the weighted source examples together."""

import torch
from torch import Tensor

from custom.data.batches import Batch
from custom.engines.compute import Pass
from custom.engines.learner import gradient, snapshot
from custom.engines.source_trainer import SourceTrainer


class PooledTrainer(SourceTrainer):
    """The source learner has the target's network, or its encoder under a head of its own."""

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        # The target draws its random numbers first, so at weights of zero this is `nosrc` to the last digit.
        target_loss = self.target_loss(batches)
        examples = self.augmentation(batches["source"])
        at_phi = self.compute.record(self.target.network.encoder, examples.slices)
        if "validation" in batches:
            slopes = self._slopes(at_phi, examples, batches["validation"])
            self.update_weights(examples, -self.target.learning_rate * self.transfer_weight * slopes / len(slopes))
        source_loss = self.weighted_loss(at_phi.features, examples)
        self.target.descend(target_loss + self.transfer_weight * source_loss)
        self.source.step()  # only a head of its own still has a gradient
        return {"loss/source": source_loss, "loss/target": target_loss}

    def _slopes(self, at_phi: Pass, examples: Batch, held_out: Batch) -> Tensor:
        """The product of each example's gradient with that of the validation loss, [B] (Ren et al. 2018)."""
        network, losses_of = self.target.network, self.source.replayable_losses(examples)
        v = gradient(self.validation_loss(held_out), network)
        of_encoder, of_head = (
            {name.removeprefix(part): value for name, value in v.items() if name.startswith(part)}
            for part in ("encoder.", "head.")
        )
        slopes = self.hypergradient.through_source(at_phi, of_encoder, losses_of, examples.lengths)
        if self.source.network is network:
            with torch.backends.cudnn.flags(enabled=False):  # cuDNN's LSTM has no second derivative
                features = at_phi.features.detach()
                point, direction = tuple(snapshot(network.head).values()), tuple(of_head.values())
                slopes += torch.autograd.functional.jvp(
                    lambda *values: losses_of(features, dict(zip(of_head, values, strict=True))), point, direction
                )[1]
        return slopes


class SlicewiseTrainer(PooledTrainer):
    """OML: every target slice is an example of its own, with its scan's label."""

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        return super().step({name: one if name == "source" else one.by_slice() for name, one in batches.items()})
