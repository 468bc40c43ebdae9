"""Fit the layer that names the class again, in closed form: a few hundred noisy steps leave it far from its best."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from custom.data.batches import Batch, BatchStream
from custom.engines.compute import Compute
from custom.engines.learner import Learner
from custom.engines.source_trainer import SourceTrainer
from custom.engines.target_trainer import TargetTrainer
from custom.networks.scan_head import padded

LOGITS_PER_UNIT = 5.0  # least squares estimates probabilities; calibration sets the final scale


@dataclass
class FinalFit:
    """Ridge regression on the slices of the training scans, and of a source that shares the target's head.

    Args:
        passes: over each set, with augmentation.
        ridge: as a share of the total variance of the target's inputs.
    """

    passes: int = 3
    ridge: float = 0.002

    @torch.no_grad()
    def __call__(self, trainer: TargetTrainer) -> None:
        layer = trainer.target.network.eval().head.linear
        if layer.out_features == 1:  # one disease: there is nothing to name
            return
        torch.manual_seed(trainer.seed)
        width = layer.in_features
        augmented = _moments_by_set(trainer, self.passes, augmented=True)
        squares, sums, total = augmented[0].diagonal()[:width], augmented[0][width, :width], augmented[0][width, width]
        penalty = self.ridge * (squares - sums**2 / total).sum() + 1e-9
        xx, xy = torch.stack(augmented).sum(dim=0).split([width + 1, layer.out_features], dim=1)
        slopes = torch.linalg.solve(xx + pad(penalty.expand(width), (0, 1)).diag(), xy)[:width]

        # Augmentation moves all features one way, so the boundary is put midway between the classes as they are.
        class_sums = torch.stack(_moments_by_set(trainer, 1, augmented=False)).sum(dim=0)[:, width + 1 :]
        middle = (class_sums[:width] / class_sums[width]).mean(dim=1)
        layer.weight.copy_(LOGITS_PER_UNIT * slopes.T)
        layer.bias.copy_(-LOGITS_PER_UNIT * middle @ slopes)


def _moments_by_set(trainer: TargetTrainer, passes: int, augmented: bool) -> list[Tensor]:
    def moments(learner: Learner, stream: BatchStream, weights: Tensor) -> Tensor:
        batches = (stream[step].to(trainer.compute.device) for step in range(passes * stream.steps_per_pass))
        shown = map(trainer.augmentation, batches) if augmented else batches
        return _moments(learner, shown, weights / (passes * len(weights)), trainer.compute)

    streams = trainer.batches.streams
    ones = trainer.target.class_weights.new_ones(len(streams["target"].dataset))
    found = [moments(trainer.target, streams["target"], ones)]
    if isinstance(trainer, SourceTrainer) and trainer.source.network is trainer.target.network:
        found.append(moments(trainer.source, streams["source"], trainer.transfer_weight * trainer.weights.values))
    return found


def _moments(learner: Learner, batches: Iterator[Batch], weights: Tensor, compute: Compute) -> Tensor:
    """The weighted sum of xᵀ[x, y], for the layer's inputs x with a 1 added, and the wanted outputs y."""
    head, total = learner.network.head, torch.zeros([], dtype=torch.float64)
    for batch in batches:
        states, shares, _ = head.read(*padded(compute.encode(learner.network.encoder, batch.slices), batch.lengths))
        allowed = head.named(learner.allowed[batch.labels]).to(states)
        telling = allowed.amin(dim=1) < allowed.amax(dim=1)  # the label rules out some of these classes, but not all
        counts = telling * learner.class_weights[batch.labels] * weights[batch.rows]
        wanted = (allowed / allowed.sum(dim=1, keepdim=True).clamp_min(1))[:, None].expand(-1, states.shape[1], -1)
        x, y = pad(states, (0, 1), value=1).flatten(0, 1), wanted.flatten(0, 1)
        total = total + ((x.T * (counts[:, None] * shares).flatten()) @ torch.cat([x, y], dim=1)).double()
    return total
