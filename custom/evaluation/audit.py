"""What in a labelled set would flatter a model: duplicate images, and shortcuts to the class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from custom.data.duplicates import duplicate_pairs, signatures
from custom.data.label_files import SPLIT_NAMES, plain_form
from custom.data.labels import Case
from custom.data.patients import patient_numbers
from custom.data.preprocessing import Prepared
from custom.errors import listed
from custom.evaluation.shortcuts import find_shortcuts, trivial_features

COMPARED_SLICES = 32


class Examined(NamedTuple):
    """What the audit keeps of a case."""

    case: Case
    signatures: np.ndarray
    trivial: dict[str, list[float]]


class Duplicate(NamedTuple):
    first: str
    second: str
    kind: str


def examine(case: Case, prepared: Prepared) -> Examined:
    return Examined(
        case,
        signatures(prepared.pixels[:: -(-len(prepared.pixels) // COMPARED_SLICES)]),
        trivial_features(case.scan, prepared),
    )


class Audit:
    """
    Attributes:
        pairs: the target cases that duplicate one another.
        copied_from: for each source example, the target cases that it duplicates.
    """

    def __init__(self, target: Sequence[Examined], source: Sequence[Examined] = ()) -> None:
        cases, count = [one.case for one in (*target, *source)], len(target)
        patients = patient_numbers(cases[:count]) + [-number for number in patient_numbers(cases[count:])]
        names = [f"{number} {case.label}" for number, case in zip(patients, cases, strict=True)]
        owners = np.unique(names, return_inverse=True)[1]
        found = duplicate_pairs([one.signatures for one in (*target, *source)], owners.tolist())
        self.pairs = [(first, second) for first, second in found if second < count]
        self.duplicates = [
            Duplicate(cases[first].name, cases[second].name, kind)
            for first, second in found
            if (kind := _kind(cases[first], cases[second], in_source=(first >= count) + (second >= count)))
        ]
        linked = DisjointSet(range(len(cases)))
        for pair in found:
            linked.merge(*pair)
        self.copied_from = [[row for row in linked.subset(one) if row < count] for one in range(count, len(cases))]
        labels, people = [case.label for case in cases[:count]], patient_numbers(cases[:count], duplicates=self.pairs)
        self.shortcuts = find_shortcuts([one.trivial for one in target], np.array(labels), np.array(people))

    def text(self, most_duplicates: int = 10) -> str:
        lines = [
            f"Audit: the {one.feature} alone predicts the class, with balanced accuracy {one.accuracy:.2f} where "
            f"chance is {one.chance:.2f}. A model can learn that in place of disease."
            for one in self.shortcuts
            if one.found
        ]
        if self.duplicates:
            pairs = [f"{first} and {second}: {kind}" for first, second, kind in self.duplicates]
            lines.append(f"Audit: {len(pairs)} pair(s) of near-duplicates:{listed(pairs, most_duplicates)}")
        checked = "no duplicates and no shortcuts" if self.shortcuts else "no duplicates"
        return "\n".join(lines) or f"Audit: {checked} found."


def _kind(first: Case, second: Case, in_source: int) -> str:
    if in_source == 1:
        return "in both target and source"
    if in_source == 2:
        return "different labels, in the source" if first.label != second.label else ""
    splits = {SPLIT_NAMES.get(plain_form(case.split)) for case in (first, second)}
    kinds = ["different labels"] * (first.label != second.label) + ["different splits"] * (len(splits) > 1)
    return ", ".join(kinds) or "different patients"
