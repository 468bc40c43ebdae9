"""Set the source weights before the first step."""

import logging
from functools import partial
from typing import Any

import torch
from ignite.engine import Events
from torch import Tensor

from custom import processes
from custom.data.batches import CachedCases, sample_slices
from custom.engines.weighting import LearnedWeights
from custom.evaluation.junk import JunkDetector, Looks, looks_of, shows_lung
from custom.evaluation.label_agreement import chance_of_right_label, cleanlab_verdict
from custom.networks import SliceEncoder

logger = logging.getLogger(__name__)
COMPARED_AT_ONCE = 4096  # comparing n examples with one another takes n³ steps


class Screening:
    """
    Args:
        judge: "agreement", or "cleanlab" for its filter alone.
        encoder: used before it has learned from either set.
        source: as training draws it.
        sets: some training scans and the source set, with their bodies and their own grey values.
    """

    def __init__(
        self,
        judge: str,
        weights: LearnedWeights,
        encoder: SliceEncoder,
        source: CachedCases,
        sets: tuple[CachedCases, CachedCases],
    ) -> None:
        self.judge, self.weights, self.encoder, self.drawn = judge, weights, encoder, source
        self.target, self.source = sets

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self)

    def __call__(self, engine: Any) -> None:
        if engine.state.epoch:  # a resumed run has its weights
            return
        if processes.leads():
            self._screen(engine.seed)
        self.weights.values.copy_(processes.from_leader(self.weights.values.cpu()))

    def _screen(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.encoder.eval()
        junk = self._junk_detector(seed) if self.judge == "agreement" else None
        for rows in torch.randperm(len(self.source)).tensor_split(-(-len(self.source) // COMPARED_AT_ONCE)):
            looks, labels = looks_of_cases(self.encoder, self.source, rows), self.source.labels[rows]
            if junk is None:
                weights = cleanlab_verdict(looks.texture, labels)[0]
            else:
                sound = junk.chance_of_sound(looks)
                sound *= torch.tensor([shows_lung(self.drawn.middle_slice(row)) for row in rows.tolist()])
                # About a quarter of junk passes for sound. Where most is junk, that is most of what passes.
                weights = sound.minimum(chance_of_right_label(looks.texture, labels)) * (sound.mean() >= 0.5)
            self.weights.values[rows] = weights.to(self.weights.values)
        doubted = int((self.weights.values < 0.5).sum())
        logger.info("Screening gave %d of %d source examples a weight under 0.5.", doubted, len(self.source))
        if not self.weights.values.any():
            logger.warning(
                "The source teaches the model nothing: most of it does not look like sound chest slices, or its labels "
                "look random. Clean it, or trust it all with --method pooled."
            )

    def _junk_detector(self, seed: int) -> JunkDetector:
        return JunkDetector(
            partial(looks_of, self.encoder), sample_slices(self.target, range(len(self.target)), [seed])
        )


def looks_of_cases(encoder: SliceEncoder, cases: CachedCases, rows: Tensor) -> Looks:
    """Each case's mean over its slices."""
    means = []
    for batch in (cases.batch(some.tolist()) for some in rows.split(32)):
        parts = looks_of(encoder, batch.slices)
        means.append([torch.segment_reduce(part, "mean", lengths=batch.lengths) for part in parts])
    return Looks(*map(torch.cat, zip(*means, strict=True)))
