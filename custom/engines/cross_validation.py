"""Patient-level cross-validation of few-shot classification."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import Trainer
from torch import nn

from custom.data.episodes import LabelledPool
from custom.engines.episode_tuner import EpisodeTuner


class CrossValidation(Trainer):
    """An epoch is a fold. An iteration fine-tunes once, and classifies the fold from one or more support sets.

    Under the paper's protocol, one fine-tuning on all the training folds serves every support set. Under the
    strict one, each support set gets its own, which sees nothing else.

    Args:
        folds: each case's fold; -1 for a case that is never tested.
        draws: support sets for each number of shots, in each fold.

    Attributes:
        results: `logits` [shots, draws, cases, classes], `labels_used` [shots, draws, folds] and, under the
            paper's protocol, each case's `distances` from its training folds.
    """

    def __init__(
        self,
        tuner: EpisodeTuner,
        pool: LabelledPool,
        folds: np.ndarray,
        shots: Sequence[int],
        draws: int,
        strict: bool,
        seed: int,
        handlers: Sequence[Any] = (),
    ) -> None:
        trials, count = list(np.ndindex(len(shots), draws)), int(folds.max()) + 1
        super().__init__(
            tuner.compute.device, count, [[trial] for trial in trials] if strict else [trials], decollate=False
        )
        self.tuner, self.pool, self.folds, self.shots, self.strict, self.seed = tuner, pool, folds, shots, strict, seed
        self.results = nn.Module()
        self.logits = torch.zeros(len(shots), draws, len(folds), len(pool.by_class))
        self.labels_used = torch.zeros(len(shots), draws, count)
        self.distances = torch.zeros(len(folds))
        for name in ("logits", "labels_used", "distances"):
            self.results.register_buffer(name, getattr(self, name))
        self.add_event_handler(Events.EPOCH_COMPLETED, self._finish_fold)
        self._register_handlers(handlers)

    def resumable_parts(self) -> dict[str, Any]:
        return {"results": self.results}

    def tested(self) -> list[int]:
        return np.flatnonzero(self.folds == self.state.epoch - 1).tolist()

    def fit_final_model(self) -> int:
        """With no fold held out. Return how many labels it used."""
        pool = self.pool.only(self._support(self.pool, 0, max(self.shots), 0)) if self.strict else self.pool
        self.tuner.tune(pool, (self.seed, 0))
        self.tuner.fit(pool.rows)
        return len(pool.rows)

    def _iteration(self, engine: Any, trials: Any) -> Any:
        fold = self.state.epoch - 1
        pool = self.pool.only(np.flatnonzero(self.folds != fold).tolist())
        supports = [self._support(pool, fold + 1, self.shots[index], draw) for index, draw in trials]
        learned = self.tuner.tune(pool.only(supports[0]) if self.strict else pool, (self.seed, self.state.iteration))
        classify = cache(partial(self.tuner.logits, asked=self.tested()))
        for (index, draw), support in zip(trials, supports, strict=True):
            self.logits[index, draw, self.tested()] = classify(tuple(support))
            self.labels_used[index, draw, fold] = len(learned.union(support))
        if not self.strict:
            self.distances[self.tested()] = torch.tensor(self.tuner.distances(pool.rows, self.tested())).float()
        self.last_support = supports[-1]

    def _support(self, pool: LabelledPool, fold: int, shots: int, draw: int) -> list[int]:
        """The same for every method and encoder, so that their results can be paired."""
        if not (self.strict or self.tuner.head.needs_queries):
            return pool.rows  # a linear head has no support set, and learns from all that it may see
        return pool.support(shots, np.random.default_rng([self.seed, fold, shots, draw]))

    def _finish_fold(self) -> None:
        right = self.logits[:, :, self.tested()].argmax(dim=3).numpy() == self.pool.labels[self.tested()]
        accuracies = zip(self.shots, right.mean(axis=(1, 2)).tolist(), strict=True)
        self.state.metrics = {f"fold_accuracy/{shots}_shots": accuracy for shots, accuracy in accuracies}
