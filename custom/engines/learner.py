"""A network with its optimiser, schedule and loss: one level of the problem."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from custom import processes
from custom.data.batches import Batch
from custom.engines.compute import Parameters, trainable
from custom.networks import ScanClassifier


def snapshot(module: nn.Module) -> Parameters:
    return {name: parameter.detach().clone() for name, parameter in trainable(module).items()}


def gradient(output: Tensor, module: nn.Module, cotangent: Tensor | None = None) -> Parameters:
    parameters = trainable(module)
    slopes = torch.autograd.grad(output, [*parameters.values()], cotangent, materialize_grads=True)
    processes.average(slopes)
    return dict(zip(parameters, slopes, strict=True))


def parameter_groups(network: ScanClassifier, head_learning_rate: float) -> list[dict[str, Any]]:
    """The encoder's group comes first, because the hypergradient takes its learning rate from there."""
    encoder, head = ([*trainable(part).values()] for part in (network.encoder, network.head))
    return [{"params": encoder}, {"params": head, "lr": head_learning_rate}]


@dataclass
class Learner:
    """
    Args:
        class_weights: [labels] multiply each example's cross-entropy.
        meanings: bool [labels, classes], the classes that each label allows; by default, its own.
    """

    network: ScanClassifier
    optimizer: torch.optim.Optimizer
    schedule: torch.optim.lr_scheduler.LRScheduler
    class_weights: Tensor
    meanings: Tensor | None = None

    def __post_init__(self) -> None:
        classes, normal = torch.arange(self.network.settings["classes"]), self.network.settings["normal"]
        own, like = classes[:, None] == classes, next(self.network.parameters())
        # The last row is that of the label SOME_DISEASE.
        self.allowed = torch.vstack([own if self.meanings is None else self.meanings, ~own[normal or 0]])
        self.allowed = self.allowed.to(like.device)
        self.class_weights = nn.functional.pad(self.class_weights, (0, 1), value=1).to(like)

    @property
    def learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def losses(self, features: Tensor, batch: Batch, dropout: bool = True) -> Tensor:
        """Slice features [N, D] to each scan's loss, [B]."""
        return self._cross_entropy(self._logits({}, features, batch.lengths, dropout), batch)

    def replayable_losses(self, batch: Batch) -> Callable[..., Tensor]:
        """The next `losses` call as a function of the features, with today's head and dropout masks for good."""
        point, device = snapshot(self.network.head), batch.slices.device
        generator = torch.cuda if device.type == "cuda" else torch
        where = [device] if device.type == "cuda" else []
        random_state = generator.get_rng_state(*where)

        def replay(features: Tensor, head: Parameters = point) -> Tensor:
            with torch.random.fork_rng(where):
                generator.set_rng_state(random_state, *where)
                return self._cross_entropy(self._logits(head, features, batch.lengths, dropout=True), batch)

        return replay

    def slice_classifier(self, head: Parameters, meanings: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """Features [N, D] to each slice's log probabilities: of the classes, or of labels with these `meanings`."""

        def classify(features: Tensor) -> Tensor:
            with torch.backends.cudnn.flags(enabled=False):  # cuDNN's LSTM has no second derivative
                logits = self._logits(head, features, torch.ones(len(features), dtype=torch.long), dropout=False)
            return logits.log_softmax(dim=1) if meanings is None else _log_chance(logits[:, None], meanings)

        return classify

    def descend(self, loss: Tensor, retain_graph: bool = False) -> None:
        loss.backward(retain_graph=retain_graph)
        self.step()

    def step(self) -> None:
        processes.average([part.grad for part in self.network.parameters() if part.grad is not None])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def parts(self) -> dict[str, Any]:
        return {"network": self.network, "optimizer": self.optimizer, "schedule": self.schedule}

    def _logits(self, head: Parameters, features: Tensor, lengths: Tensor, dropout: bool) -> Tensor:
        self.network.head.dropout.train(dropout)  # the LSTM stays in training mode, which cuDNN's backward needs
        return functional_call(self.network.head, head, (features, lengths))

    def _cross_entropy(self, logits: Tensor, batch: Batch) -> Tensor:
        return -self.class_weights[batch.labels] * _log_chance(logits, self.allowed[batch.labels])


def _log_chance(logits: Tensor, allowed: Tensor) -> Tensor:
    """Of any of the `allowed` classes."""
    return logits.log_softmax(dim=-1).where(allowed, -torch.inf).logsumexp(dim=-1)
