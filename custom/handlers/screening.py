"""Set the source weights before the first step."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from custom.data.batches import CachedCases, sample_slices
from custom.engines.weighting import LearnedWeights
from custom.evaluation.junk import JunkDetector, Looks, looks_of
from custom.evaluation.label_agreement import chance_of_right_label, cleanlab_verdict
from custom.networks import SliceEncoder

logger = logging.getLogger(__name__)
COMPARED_AT_ONCE = 4096  # comparing n examples with one another takes n³ steps
Judge = Callable[[Looks, Tensor], Tensor]


def agreement(look: Callable[[Tensor], Looks], target_slices: Tensor) -> Judge:
    """The lower of two chances: that the picture is a sound chest slice, and that its label is right."""
    junk = JunkDetector(look, target_slices)
    return lambda looks, labels: junk.chance_of_sound(looks).minimum(chance_of_right_label(looks.texture, labels))


def cleanlab(look: Callable[[Tensor], Looks], target_slices: Tensor) -> Judge:
    return lambda looks, labels: cleanlab_verdict(looks.texture, labels)[0].float()


JUDGES = {"agreement": agreement, "cleanlab": cleanlab}


class Screening:
    """
    Args:
        judge: a name from `JUDGES`.
        encoder: used before it has learned from either set.
        sets: some training scans and the source set, with their bodies and their own grey values.
    """

    def __init__(
        self, judge: str, weights: LearnedWeights, encoder: SliceEncoder, sets: tuple[CachedCases, CachedCases]
    ) -> None:
        self.judge, self.weights, self.encoder = JUDGES[judge], weights, encoder
        self.target, self.source = sets

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self)

    def __call__(self, engine: Any) -> None:
        if engine.state.epoch:  # a resumed run has its weights
            return
        torch.manual_seed(engine.seed)
        look = partial(looks_of, self.encoder.eval())
        judge = self.judge(look, sample_slices(self.target, range(len(self.target)), [engine.seed]))
        for rows in torch.randperm(len(self.source)).tensor_split(-(-len(self.source) // COMPARED_AT_ONCE)):
            weights = judge(looks_of_cases(self.encoder, self.source, rows), self.source.labels[rows])
            self.weights.values[rows] = weights.to(self.weights.values)
        doubted = int((self.weights.values < 0.5).sum())
        logger.info("Screening gave %d of %d source examples a weight under 0.5.", doubted, len(self.source))


def looks_of_cases(encoder: SliceEncoder, cases: CachedCases, rows: Tensor) -> Looks:
    """Each case's mean over its slices."""
    means = []
    for batch in (cases.batch(some.tolist()) for some in rows.split(32)):
        parts = looks_of(encoder, batch.slices)
        means.append([torch.segment_reduce(part, "mean", lengths=batch.lengths) for part in parts])
    return Looks(*map(torch.cat, zip(*means, strict=True)))
