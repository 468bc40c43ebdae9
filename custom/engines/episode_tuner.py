"""Fine-tune an encoder on episodes, again and again from the same start, and classify with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from custom.data.batches import Batch, CachedCases, sample_slices
from custom.data.episodes import Episode, LabelledPool
from custom.engines.compute import Compute, trainable
from custom.errors import InputError
from custom.evaluation.familiarity import MOST_SCANS, TypicalFeatures
from custom.networks import ScanClassifier
from custom.networks.fast_form import FastEncoder
from custom.networks.few_shot_heads import FewShotHead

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
            self._descend(episodes, generator)
            self.compute.measure_statistics(self.network.encoder, lambda: sample_slices(self.cases, pool.rows, seed))
            self.network.eval()
            self._encoder, self._features = self._fresh_features()
        if self._lacks_lesion_direction():
            diseased = self.cases.labels[pool.rows].to(self.compute.device) != self.network.settings["normal"]
            self.head.find_lesion_direction(self._slice_features(pool.rows), diseased)
            return set(pool.rows)
        return {row for support, queries in episodes for row in support + queries}

    def fit(self, support: Sequence[int]) -> None:
        self.head.fit(self.features(support), self.cases.labels[list(support)].to(self.compute.device))

    @torch.no_grad()
    def logits(self, support: Sequence[int], asked: Sequence[int]) -> Tensor:
        """[len(asked), classes], with the head fitted to the support."""
        self.fit(support)
        return self.head.scores(self.features(asked)).cpu()

    def features(self, rows: Sequence[int]) -> Tensor:
        """[len(rows), D]."""
        scans = self._slice_features(rows)
        parts = (scans[first : first + CASES_AT_ONCE] for first in range(0, len(scans), CASES_AT_ONCE))
        return torch.cat([self.head.pooled(torch.cat(part), torch.tensor([*map(len, part)])) for part in parts])

    def typical(self, rows: Sequence[int]) -> TypicalFeatures:
        return TypicalFeatures.fit(self._means(rows[:: -(-len(rows) // MOST_SCANS)]))

    def distances(self, learned: Sequence[int], asked: Sequence[int]) -> np.ndarray:
        return self.typical(learned).distances(self._means(asked))

    def _means(self, rows: Sequence[int]) -> np.ndarray:
        return torch.stack([scan.mean(dim=0) for scan in self._slice_features(rows)]).cpu().numpy()

    def _lacks_lesion_direction(self) -> bool:
        pools = 0 < self.head.top_slices < max(scan.slice_count for scan in self.cases.scans)
        return pools and not self.head.lesion_direction.any()

    @torch.no_grad()
    def _slice_features(self, rows: Sequence[int]) -> list[Tensor]:
        """Each case is encoded once for as long as the encoder stays the same."""
        missing = sorted(set(rows) - self._features.keys())
        for first in range(0, len(missing), CASES_AT_ONCE):
            some = missing[first : first + CASES_AT_ONCE]
            batch = self.cases.batch(some).to(self.compute.device)
            features = self._encoder.features(batch.slices, self.compute.chunk_size)
            if not features.isfinite().all():
                raise InputError("Fine-tuning diverged. No saved model was changed. Lower --learning_rate.")
            self._features.update(zip(some, features.split(batch.lengths.tolist()), strict=True))
        return [self._features[row] for row in rows]

    def _fresh_features(self) -> tuple[FastEncoder, dict[int, Tensor]]:
        """Heads are fitted through the encoder that scoring uses, whose rounding differs from training's."""
        return FastEncoder(self.network.encoder, self.compute.bfloat16), {}

    def _descend(self, episodes: list[Episode], generator: np.random.Generator) -> None:
        self.network.train()
        optimizer = torch.optim.Adam(trainable(self.network).values(), self.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(episodes))
        for support, queries in tqdm(episodes, "Fine-tuning", leave=False, unit="episode", delay=10, mininterval=1):
            batch = self.cases.batch(support + queries, self.episode_slices, generator).to(self.compute.device)
            features = self.compute.encode(self.network.encoder, self.augmentation(batch).slices)
            self.head.episode_loss(self.head.pooled(features, batch.lengths), batch.labels, len(support)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
