"""A network with its optimiser, schedule and loss: one level of the problem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, softplus

from custom.data.batches import SOME_DISEASE, Batch
from custom.engines.compute import Parameters
from custom.networks import ScanClassifier


def trainable(module: nn.Module) -> Parameters:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def snapshot(module: nn.Module) -> Parameters:
    return {name: parameter.detach().clone() for name, parameter in trainable(module).items()}


def parameter_groups(network: ScanClassifier, head_learning_rate: float) -> list[dict[str, Any]]:
    """The encoder's group comes first, because the hypergradient takes its learning rate from there."""
    encoder, head = ([*trainable(part).values()] for part in (network.encoder, network.head))
    return [{"params": encoder}, {"params": head, "lr": head_learning_rate}]


@dataclass
class Learner:
    """`class_weights` [classes] multiply each example's cross-entropy."""

    network: ScanClassifier
    optimizer: torch.optim.Optimizer
    schedule: torch.optim.lr_scheduler.LRScheduler
    class_weights: Tensor

    def __post_init__(self) -> None:
        self.class_weights = self.class_weights.to(next(self.network.parameters()))

    @property
    def learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def losses(self, features: Tensor, batch: Batch, dropout: bool = True) -> Tensor:
        """Slice features [N, D] to each scan's loss, [B]."""
        self.network.head.dropout.train(dropout)  # the LSTM stays in training mode, which cuDNN's backward needs
        return self._cross_entropy(self.network.head(features, batch.lengths), batch)

    def replayable_losses(self, batch: Batch) -> Callable[[Tensor], Tensor]:
        """The next `losses` call as a function of the features, with today's head and dropout masks for good."""
        head, point, device = self.network.head, snapshot(self.network.head), batch.slices.device
        generator = torch.cuda if device.type == "cuda" else torch
        where = [device] if device.type == "cuda" else []
        random_state = generator.get_rng_state(*where)

        def replay(features: Tensor) -> Tensor:
            with torch.random.fork_rng(where):
                generator.set_rng_state(random_state, *where)
                return self._cross_entropy(functional_call(head, point, (features, batch.lengths)), batch)

        return replay

    def descend(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def parts(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self.optimizer, "schedule": self.schedule}

    def _cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        losses = cross_entropy(logits, batch.labels, self.class_weights, reduction="none", ignore_index=SOME_DISEASE)
        painted = softplus(logits[:, self.network.head.normal])  # that logit is the log odds of health
        return torch.where(batch.labels == SOME_DISEASE, painted, losses)
