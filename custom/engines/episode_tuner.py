"""Fine-tune an encoder on episodes, again and again from the same start, and classify with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from custom.data.batches import Batch, CachedCases, sample_slices
from custom.data.episodes import Episode, LabelledPool
from custom.engines.compute import Compute
from custom.engines.learner import trainable
from custom.errors import InputError
from custom.evaluation.familiarity import MOST_SCANS, TypicalFeatures
from custom.networks import ScanClassifier
from custom.networks.fast_form import FastEncoder
from custom.networks.few_shot_heads import FewShotHead, scan_features

CASES_AT_ONCE = 32


@dataclass
class EpisodeTuner:
    """Rows are positions in `cases`.

    Args:
        episodes: steps of fine-tuning; 0 leaves the encoder as it is.
        ways, shots, queries: classes in an episode (None for all), and support and query cases of each.
        episode_slices: the most slices of a scan that an episode sees.
    """

    network: ScanClassifier
    cases: CachedCases
    compute: Compute
    augmentation: Callable[[Batch], Batch]
    episodes: int
    ways: int | None
    shots: int
    queries: int
    episode_slices: int
    learning_rate: float

    def __post_init__(self) -> None:
        assert isinstance(self.network.head, FewShotHead)
        if (self.ways or 0) > (classes := self.network.settings["classes"]):
            raise InputError(f"--ways {self.ways} is more than the {classes} classes. Lower it.")
        self.head = self.network.head
        self._start = {name: value.clone() for name, value in self.network.state_dict().items()}
        self._untouched = self._fresh_features()
        self.reset()

    def reset(self) -> None:
        self.network.load_state_dict(self._start)
        self.network.eval()
        self._encoder, self._features = self._untouched

    def tune(self, pool: LabelledPool, seed: Sequence[int]) -> set[int]:
        """Start afresh, learn from the pool, and return the rows whose labels were used."""
        self.reset()
        generator = np.random.default_rng(seed)
        drawn = [pool.episode(self.ways, self.shots, self.queries, generator) for _ in range(self.episodes)]
        episodes = [episode for episode in drawn if episode.queries or not self.head.needs_queries]
        if episodes:
            torch.manual_seed(int(generator.integers(2**63)))
            self._descend(episodes)
            self.compute.measure_statistics(self.network.encoder, sample_slices(self.cases, pool.rows, seed))
            self.network.eval()
            self._encoder, self._features = self._fresh_features()
        return {row for support, queries in episodes for row in support + queries}

    def fit(self, support: Sequence[int]) -> None:
        self.head.fit(self.features(support), self.cases.labels[list(support)].to(self.compute.device))

    @torch.no_grad()
    def logits(self, support: Sequence[int], asked: Sequence[int]) -> Tensor:
        """[len(asked), classes], with the head fitted to the support."""
        self.fit(support)
        return self.head.scores(self.features(asked)).cpu()

    @torch.no_grad()
    def features(self, rows: Sequence[int]) -> Tensor:
        """[len(rows), D]. Each case is encoded once for as long as the encoder stays the same."""
        missing = sorted(set(rows) - self._features.keys())
        for first in range(0, len(missing), CASES_AT_ONCE):
            some = missing[first : first + CASES_AT_ONCE]
            batch = self.cases.batch(some).to(self.compute.device)
            scans = scan_features(self._encoder.features(batch.slices, self.compute.chunk_size), batch.lengths)
            if not scans.isfinite().all():
                raise InputError("Fine-tuning diverged. No saved model was changed. Lower --learning_rate.")
            self._features.update(zip(some, scans, strict=True))
        return torch.stack([self._features[row] for row in rows])

    def typical(self, rows: Sequence[int]) -> TypicalFeatures:
        return TypicalFeatures.fit(self.features(rows[:: -(-len(rows) // MOST_SCANS)]).cpu().numpy())

    def distances(self, learned: Sequence[int], asked: Sequence[int]) -> np.ndarray:
        return self.typical(learned).distances(self.features(asked).cpu().numpy())

    def _fresh_features(self) -> tuple[FastEncoder, dict[int, Tensor]]:
        """Heads are fitted through the encoder that scoring uses, whose rounding differs from training's."""
        return FastEncoder(self.network.encoder, self.compute.bfloat16), {}

    def _descend(self, episodes: list[Episode]) -> None:
        self.network.train()
        optimizer = torch.optim.Adam(trainable(self.network).values(), self.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(episodes))
        for support, queries in tqdm(episodes, "Fine-tuning", leave=False, unit="episode", delay=10, mininterval=1):
            batch = self.cases.batch(support + queries).thinned(self.episode_slices).to(self.compute.device)
            features = self.compute.encode(self.network.encoder, self.augmentation(batch).slices)
            self.head.episode_loss(scan_features(features, batch.lengths), batch.labels, len(support)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
