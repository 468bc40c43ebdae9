"""Batches that depend only on the seed and the step, so that a resumed run sees what an unbroken one would."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from custom.data.cache import ScanCache
from custom.data.labels import Case
from custom.data.marks import recognised
from custom.data.scan import Scan
from custom.parallel import loader_processes

SAMPLE_SLICES = 256
SOME_DISEASE = -1  # as a label: not the normal class


class Batch(NamedTuple):
    """Scans packed end to end, so that no padding passes through an encoder.

    Attributes:
        slices: uint8 [N, 1, H, W].
        lengths: [B] slices in each scan; stays on the CPU.
        labels: [B] class indices.
        rows: [B] positions of the scans in their set.
    """

    slices: Tensor
    lengths: Tensor
    labels: Tensor
    rows: Tensor

    def to(self, device: torch.device) -> Batch:
        slices, labels, rows = (part.to(device, non_blocking=True) for part in (self.slices, self.labels, self.rows))
        return Batch(slices, self.lengths, labels, rows)

    def by_slice(self) -> Batch:
        owners = torch.repeat_interleave(self.lengths)
        return Batch(self.slices, torch.ones_like(owners), self.labels[owners], self.rows[owners])


class CachedCases(Dataset):
    def __init__(self, data: Sequence[Case], classes: Sequence[str], cache: ScanCache) -> None:
        self.data = data
        self.scans = [case.scan for case in data]
        self.cache = cache
        self.labels = torch.tensor([classes.index(case.label) for case in data])

    def __len__(self) -> int:
        return len(self.data)

    def class_weights(self) -> Tensor:
        """Loss weights that give each class the same total and average 1 over the set."""
        counts = self.labels.bincount()
        return len(self) / (len(counts) * counts)

    def patients(self) -> np.ndarray:
        """A number for each case's `patient`."""
        return np.unique([case.patient for case in self.data], return_inverse=True)[1]

    def among(self, seen: str) -> np.ndarray:
        """For each case, whether a model with these marks has learned from its patient."""
        marks = [np.array(self.cache(scan).marks, np.int64) for scan in self.scans]
        return recognised(seen, marks, self.patients().tolist())

    def middle_slice(self, row: int) -> Tensor:
        scan = self.cache.pixels(self.scans[row])
        return torch.tensor(scan[len(scan) // 2])[None]

    def batch(
        self, rows: Sequence[int], most: int | None = None, generator: np.random.Generator | None = None
    ) -> Batch:
        """With `most`, only that many slices of each scan are read, evenly spaced from a random start."""
        scans = []
        for row in rows:
            scan = self.cache.pixels(self.scans[row])
            if most and generator and len(scan) > most:
                scan = scan[(np.arange(most) * len(scan) + generator.integers(len(scan))) // most]
            scans.append(np.array(scan))  # a copy, since each map holds a file open
        lengths, picked = torch.tensor([len(scan) for scan in scans]), torch.tensor(rows)
        return Batch(torch.from_numpy(np.concatenate(scans))[:, None], lengths, self.labels[picked], picked)


class CachedSlices:
    """The slices of some scans as one unlabelled set. Only those of a batch are read from disk."""

    def __init__(self, scans: Sequence[Scan], counts: Sequence[int], cache: ScanCache) -> None:
        self.scans, self.cache, self.starts = scans, cache, np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def batch(self, rows: Sequence[int], *_: object) -> Batch:
        owners = self.starts.searchsorted(rows, side="right") - 1
        places = zip(owners.tolist(), rows - self.starts[owners], strict=True)
        slices = torch.from_numpy(
            np.stack([self.cache.pixels(self.scans[owner])[index].copy() for owner, index in places])
        )
        ones = torch.ones(len(rows), dtype=torch.long)
        return Batch(slices[:, None], ones, -ones, torch.tensor(rows))


class BatchStream:
    """Endless shuffled passes over a set, each cut into batches of near-equal size."""

    def __init__(
        self, dataset: CachedCases | CachedSlices, batch_size: int, seed: Sequence[int], slices: int | None = None
    ) -> None:
        self.dataset, self.slices = dataset, slices
        self.seed = tuple(seed)
        self.steps_per_pass = -(-len(dataset) // batch_size)

    def __getitem__(self, step: int) -> Batch:
        lap, place = divmod(step, self.steps_per_pass)
        rows = _shuffled(len(self.dataset), (*self.seed, lap))[place :: self.steps_per_pass]
        return self.dataset.batch(rows.tolist(), self.slices, np.random.default_rng((*self.seed, step, 1)))

    def sample(self) -> Tensor:
        return sample_slices(self.dataset, range(len(self.dataset)), self.seed)


def sample_slices(dataset: CachedCases | CachedSlices, rows: Sequence[int], seed: Sequence[int]) -> Tensor:
    """Up to `SAMPLE_SLICES` slices, from as many of the rows as possible."""
    rows, generator = (
        [rows[at] for at in _shuffled(len(rows), tuple(seed))[:SAMPLE_SLICES]],
        np.random.default_rng(seed),
    )
    scans = (dataset.batch([row]).slices for row in rows)
    return torch.cat([scan[generator.permutation(len(scan)).tolist()[: SAMPLE_SLICES // len(rows)]] for scan in scans])


@lru_cache(maxsize=8)
def _shuffled(count: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class TrainingBatches(Dataset):
    """One batch from each named set a step. An epoch is one pass over the set named "target".

    Args:
        sets: name to (dataset, batch size); a set whose dataset is None is left out.
        slices: the most slices that a step sees of each scan.
        workers: loader processes; by default none when the CPU also trains.
    """

    def __init__(
        self,
        sets: dict[str, tuple[CachedCases | CachedSlices | None, int]],
        seed: int,
        device: torch.device,
        workers: int | None = None,
        slices: int | None = None,
    ) -> None:
        self.streams = {
            name: BatchStream(dataset, size, (seed, number), slices)
            for number, (name, (dataset, size)) in enumerate(sets.items())
            if dataset is not None
        }
        self.on_gpu = device.type == "cuda"
        self.workers = (4 if self.on_gpu else 0) if workers is None else workers
        self.epoch = 0

    def __len__(self) -> int:
        return self.streams["target"].steps_per_pass

    def __getitem__(self, step: int) -> dict[str, Batch]:
        return {name: stream[step] for name, stream in self.streams.items()}

    def __iter__(self) -> Iterator[dict[str, Batch]]:
        steps = range(self.epoch * len(self), (self.epoch + 1) * len(self))
        yield from DataLoader(self, None, sampler=steps, pin_memory=self.on_gpu, **loader_processes(self.workers))
