"""What all trainers share: repeatable steps, and each epoch's mean losses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import IterationEvents, Trainer
from torch import Tensor

from custom import processes
from custom.data.batches import Batch, TrainingBatches
from custom.engines.compute import Compute
from custom.errors import InputError


class SeededTrainer(Trainer):
    """At the end of each epoch, `state.metrics` holds the mean of all that `step` returns, before handlers run."""

    def __init__(
        self, batches: TrainingBatches, compute: Compute, max_epochs: int, seed: int, handlers: Sequence[Any] = ()
    ) -> None:
        super().__init__(compute.device, max_epochs, batches, decollate=False)
        self.batches, self.compute, self.seed = batches, compute, seed
        self._step_losses: list[dict[str, Tensor]] = []
        self.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._finish_epoch)
        self._register_handlers([handler for handler in handlers if handler is not None])

    def resumable_parts(self) -> dict[str, Any]:
        """Everything with a `state_dict` that the next epoch depends on."""
        raise NotImplementedError

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        raise NotImplementedError

    def _iteration(self, engine: Any, batchdata: dict[str, Any]) -> dict[str, Tensor]:
        # Seeding each step from its number is what lets a resumed run repeat an unbroken one.
        torch.manual_seed(int(np.random.SeedSequence([self.seed, self.state.iteration]).generate_state(1)[0]))
        losses = self.step({name: batch.to(self.compute.device) for name, batch in batchdata.items()})
        self.state.output = {name: loss.detach() for name, loss in losses.items()}
        self._step_losses.append(self.state.output)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _start_epoch(self) -> None:
        self.batches.epoch = self.state.epoch - 1
        self.set_data(self.batches)
        self._step_losses.clear()

    def _finish_epoch(self) -> None:
        steps = self._step_losses
        means = {name: torch.stack([step[name] for step in steps]).mean().item() for name in steps[0]}
        self.state.metrics = processes.from_leader(means)  # all must stop at the same epoch
        if not np.isfinite(list(self.state.metrics.values())).all():
            raise InputError(
                f"Training diverged in epoch {self.state.epoch}: a loss is not finite. No saved model was changed. "
                "Lower --learning_rate."
            )
