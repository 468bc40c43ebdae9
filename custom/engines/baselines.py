"""The paper's baselines that rearrange its stages."""

import torch
from torch import Tensor

from custom.data.batches import Batch
from custom.engines.compute import Parameters, trainable
from custom.engines.learner import snapshot
from custom.engines.target_trainer import TargetTrainer
from custom.engines.three_level_trainer import PullBack, ThreeLevelTrainer


class TiedWeights(ThreeLevelTrainer):
    """RegW: the transfer loss is ‖φ - θ'‖², so w is -2v."""

    def couple(self, scans: Batch, examples: Batch) -> tuple[Tensor, Tensor, PullBack]:
        encoder = self.target.network.encoder
        return (
            self.compute.encode_together(encoder, scans.slices),
            _squared_distance(trainable(encoder), snapshot(self.source.network.encoder)),
            lambda v: {name: -2 * part for name, part in v.items()},
        )


class MultiTask(TiedWeights):
    """MTL: both encoders descend one objective, so the tie pulls on the source's too."""

    def pull_on_source(self) -> Tensor:
        theta, phi = trainable(self.source.network.encoder), snapshot(self.target.network.encoder)
        return self.transfer_weight * _squared_distance(theta, phi)


class SourceFirst(ThreeLevelTrainer):
    """NoWt: every step of stage I comes before the first of stage II."""

    def step(self, batches: dict[str, Batch]) -> dict[str, Tensor]:
        return self.stage_two(self.target_scans(batches), self.augmentation(batches["source"]))[0]

    def prepare(self) -> None:
        super().prepare()
        steps = len(self.batches)
        for epoch in range(self.state.max_epochs or 0):
            for step in range(epoch * steps, (epoch + 1) * steps):
                self.stage_one(self.augmentation(self.batches.streams["source"][step].to(self.compute.device)))
            self.source.schedule.step()


class Pretrained(SourceFirst):
    """Pretrain: the finished source encoder is the target's start, and nothing more is transferred."""

    step = TargetTrainer.step

    def prepare(self) -> None:
        super().prepare()
        self.target.network.encoder.load_state_dict(self.source.network.encoder.state_dict())
        TargetTrainer.prepare(self)


def _squared_distance(moving: Parameters, fixed: Parameters) -> Tensor:
    return torch.stack([(value - fixed[name]).square().sum() for name, value in moving.items()]).sum()
