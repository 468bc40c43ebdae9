"""Split a labelled set by patient, stratified by class."""

from collections.abc import Sequence

import numpy as np

from custom.data.grouping import grouped
from custom.data.label_files import SPLIT_NAMES, plain_form
from custom.data.labels import Case
from custom.errors import InputError, listed

SPLITS = ("train", "validation", "test")


def split_by_patient(cases: Sequence[Case], patients: Sequence[int], shares: Sequence[float], seed: int) -> list[str]:
    """Each case's split. A split that the user gave is kept; any that is missing is drawn from the training part."""
    split_of = _given_splits(cases, patients)
    members = {
        label: sorted({patient for case, patient in zip(cases, patients, strict=True) if case.label == label})
        for label in sorted({case.label for case in cases})
    }
    missing = [split for split in SPLITS[1:] if split not in split_of.values()]
    settled = {patient for patient, split in split_of.items() if split != "train"}
    generator = np.random.default_rng(seed)
    # Rare classes choose first, because a patient with scans in two classes counts for both.
    for label, group in sorted(members.items(), key=lambda item: len(item[1])):
        if len(group) < len(SPLITS):
            raise InputError(
                f"Class {label!r} has {len(group)} patient(s), and training, validation and test need one each. "
                "Add patients or remove the class. If different patients share a DICOM patient ID, "
                "give each a folder or name them in the patient column of labels.csv."
            )
        free = [patient for patient in generator.permutation(group).tolist() if patient not in settled]
        settled.update(free)
        for split in missing:
            quota = max(1, round(len(group) * shares[SPLITS.index(split)] / sum(shares)))
            for _ in range(min(quota - sum(split_of[patient] == split for patient in group), len(free) - 1)):
                split_of[free.pop()] = split
    for label, group in members.items():
        for split in SPLITS:
            if not any(split_of[patient] == split for patient in group):
                raise InputError(f"Class {label!r} has no patient in the {split} split. Add one there.")
    return [split_of[patient] for patient in patients]


def _given_splits(cases: Sequence[Case], patients: Sequence[int]) -> dict[int, str]:
    if not any(case.split for case in cases):
        return dict.fromkeys(patients, "train")
    for case in cases:
        if plain_form(case.split) not in SPLIT_NAMES:
            raise InputError(f"{case.where}: the split is {case.split!r}. Write train, validation or test.")
    given = [SPLIT_NAMES[plain_form(case.split)] for case in cases]
    leaks = [
        " and ".join(f"{cases[alike[0]].where} ({given[alike[0]]})" for alike in grouped(own, given.__getitem__))
        for own in grouped(range(len(cases)), patients.__getitem__)
        if len({given[index] for index in own}) > 1
    ]
    if leaks:
        raise InputError(
            "The given split puts one patient in two splits, going by patient names, DICOM tags or identical "
            f"images. Keep each patient in one split, or remove the split column:{listed(leaks)}"
        )
    return dict(zip(patients, given, strict=True))


def patient_folds(labels: np.ndarray, patients: np.ndarray, testable: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each case's fold, stratified by class; -1 where it is not `testable`. There is at most a fold a patient."""
    generator, fold_of = np.random.default_rng(seed), dict[int, int]()
    for label in np.bincount(labels).argsort(kind="stable"):  # rare classes first, as above
        for patient in generator.permutation(np.unique(patients[testable & (labels == label)])).tolist():
            fold_of.setdefault(patient, len(fold_of) % count)
    return np.array([fold_of.get(patient, -1) for patient in patients.tolist()])
