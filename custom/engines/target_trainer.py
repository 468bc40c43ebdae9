"""Train the target model on its own labels: the method `nosrc`, and the base of three-level training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from custom.data.batches import Batch
from custom.engines.learner import Learner
from custom.engines.seeded_trainer import SeededTrainer


class TargetTrainer(SeededTrainer):
    """`augmentation` changes every training batch; before it, `lesions` adds to those of the target."""

    def __init__(
        self,
        target: Learner,
        augmentation: Callable[[Batch], Batch] | None = None,
        lesions: Callable[[Batch], Batch] | None = None,
        **common: Any,
    ) -> None:
        self.target = target
        self.augmentation, self.lesions = (change or (lambda batch: batch) for change in (augmentation, lesions))
        super().__init__(**common)

    def learners(self) -> dict[str, Learner]:
        return {"target": self.target}

    def resumable_parts(self) -> dict[str, Any]:
        return {
            f"{level}_{name}": part
            for level, learner in self.learners().items()
            for name, part in learner.parts().items()
        }

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        self.target.descend(loss := self.target_loss(batches))
        return {"loss/target": loss}

    def target_scans(self, batches: dict[str, Batch]) -> Batch:
        return self.augmentation(self.lesions(batches["target"]))

    def target_loss(self, batches: dict[str, Batch]) -> Tensor:
        scans = self.target_scans(batches)
        return self.target.losses(self.compute.encode_together(self.target.network.encoder, scans.slices), scans).mean()

    def prepare(self) -> None:
        """Once, before the first step."""
        for name, learner in self.learners().items():
            sample = self.batches.streams[name].sample().to(self.compute.device)
            with torch.no_grad():
                learner.network.head.standardise_like(self.compute.encode_together(learner.network.encoder, sample))

    def _start_epoch(self) -> None:
        super()._start_epoch()
        for learner in self.learners().values():
            learner.network.train()
        if self.state.epoch == 1:
            torch.manual_seed(self.seed)
            self.prepare()

    def _finish_epoch(self) -> None:
        super()._finish_epoch()
        self.state.metrics["learning_rate"] = self.target.learning_rate
        for learner in self.learners().values():
            learner.schedule.step()
        self.compute.measure_statistics(self.target.network.encoder, self.batches.streams["target"].sample)
