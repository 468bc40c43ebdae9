"""Train the target model on its own labels: the method `nosrc`, and the base of three-level training."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, Trainer
from torch import Tensor

from custom.data.batches import Batch, TrainingBatches
from custom.engines.compute import Compute
from custom.engines.learner import Learner
from custom.errors import InputError

SAMPLE_SLICES = 256


class TargetTrainer(Trainer):
    """At the end of each epoch, `state.metrics` holds the epoch's mean of every loss, before handlers run."""

    def __init__(
        self,
        target: Learner,
        batches: TrainingBatches,
        compute: Compute,
        max_epochs: int,
        seed: int,
        augmentation: Callable[[Batch], Batch] | None = None,
        handlers: Sequence[Any] = (),
    ) -> None:
        super().__init__(compute.device, max_epochs, batches, decollate=False)
        self.target, self.batches, self.compute, self.seed = target, batches, compute, seed
        self.augmentation = augmentation or (lambda batch: batch)
        self._step_losses: list[dict[str, Tensor]] = []
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)
        self._register_handlers(handlers)

    def learners(self) -> dict[str, Learner]:
        return {"target": self.target}

    def resumable_parts(self) -> dict[str, Any]:
        """Everything with a `state_dict` that the next epoch depends on."""
        return {
            f"{level}_{name}": part
            for level, learner in self.learners().items()
            for name, part in learner.parts().items()
        }

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        scans = self.augmentation(batches["target"])
        loss = self.target.losses(self.compute.encode(self.target.network.encoder, scans.slices), scans).mean()
        self.target.descend(loss)
        return {"loss/target": loss}

    def _iteration(self, engine: Any, batchdata: dict[str, Any]) -> dict[str, Tensor]:
        # Seeding each step from its number is what lets a resumed run repeat an unbroken one.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, self.state.iteration]).generate_state(1)[0]))
        losses = self.step({name: batch.to(self.compute.device) for name, batch in batchdata.items()})
        self.state.output = {name: loss.detach() for name, loss in losses.items()}
        self._step_losses.append(self.state.output)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    @torch.no_grad()
    def _encode_sample(self, name: str) -> Tensor:
        slices = self.batches.streams[name].sample(SAMPLE_SLICES).to(self.compute.device)
        return self.compute.encode(self.learners()[name].network.encoder, slices)

    def _start_epoch(self) -> None:
        self.batches.epoch = self.state.epoch - 1
        self.set_data(self.batches)
        self._step_losses.clear()
        for name, learner in self.learners().items():
            learner.network.train()
            if self.state.epoch == 1:
                learner.network.head.standardise_like(self._encode_sample(name))

    def _finish_epoch(self) -> None:
        steps = self._step_losses
        self.state.metrics = {name: torch.stack([step[name] for step in steps]).mean().item() for name in steps[0]}
        if not np.isfinite(list(self.state.metrics.values())).all():
            raise InputError(
                f"Training diverged in epoch {self.state.epoch}: a loss is not finite. No saved model was changed. "
                "Lower --learning_rate and --head_learning_rate."
            )
        self.state.metrics["learning_rate"] = self.target.learning_rate
        for learner in self.learners().values():
            learner.schedule.step()
        if self.target.network.encoder.batch_norm == "batch":
            with self.target.network.encoder.measuring_statistics():
                self._encode_sample("target")
