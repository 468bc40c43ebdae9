"""Draw support sets and episodes from labelled cases, keeping patients apart."""

from collections.abc import Iterable
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from custom.data.grouping import grouped


class Episode(NamedTuple):
    support: list[int]
    queries: list[int]


class LabelledPool:
    """The `rows` that may be drawn from a set whose cases have these `labels` and `patients`."""

    def __init__(self, rows: Iterable[int], labels: np.ndarray, patients: np.ndarray) -> None:
        self.rows, self.labels, self.patients = sorted(rows), labels, patients
        self.by_class = grouped(self.rows, labels.__getitem__)
        self._by_patient = [grouped(members, patients.__getitem__) for members in self.by_class]

    def only(self, rows: Iterable[int]) -> LabelledPool:
        return LabelledPool(rows, self.labels, self.patients)

    def support(self, shots: int, generator: np.random.Generator) -> list[int]:
        """`shots` cases of every class, from as many patients as it has."""
        return [row for way in range(len(self.by_class)) for row in self._draw(way, shots, shots, generator)]

    def episode(self, ways: int | None, shots: int, queries: int, generator: np.random.Generator) -> Episode:
        """Up to `shots` and `queries` cases from each of `ways` classes. The support takes at most half of the
        patients of a class, rounded up, and no query is from one of its patients."""
        chosen = generator.permutation(len(self.by_class))[:ways].tolist()
        halves = {way: min(shots, -(-len(self._by_patient[way]) // 2)) for way in chosen}
        support = [row for way in chosen for row in self._draw(way, shots, halves[way], generator)]
        asked = []
        for way in chosen:
            members = np.array(self.by_class[way])
            others = members[~np.isin(self.patients[members], self.patients[support])]
            asked += generator.choice(others, min(queries, len(others)), replace=False).tolist()
        return Episode(support, asked)

    def _draw(self, way: int, count: int, patient_count: int, generator: np.random.Generator) -> list[int]:
        patients = self._by_patient[way]
        picked = generator.choice(len(patients), min(patient_count, len(patients)), replace=False)
        rounds = zip_longest(*(generator.permutation(patients[index]).tolist() for index in picked))
        return list(islice((row for rows in rounds for row in rows if row is not None), count))
