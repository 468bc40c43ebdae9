"""Split a labelled set by patient, stratified by class."""

import math
from collections.abc import Sequence

import numpy as np

from custom.data.grouping import grouped
from custom.data.label_files import SPLIT_NAMES, plain_form
from custom.data.labels import Case
from custom.errors import InputError, listed

SPLITS = ("train", "validation", "test")
LEAST_CALIBRATION_PATIENTS, LEAST_CALIBRATION_PATIENTS_A_CLASS = 20, 2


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


def train_on_straddling_duplicates(cases: Sequence[Case], patients: Sequence[int], linked: Sequence[int]) -> None:
    """Where near-duplicates, which `linked` counts as one patient, were given different splits, all go to training."""
    given = _given_splits(cases, patients)
    for rows in grouped(range(len(cases)), linked.__getitem__):
        if len({given[patients[row]] for row in rows}) > 1:
            for row in rows:
                cases[row].split = "train"


def with_calibration_part(
    cases: Sequence[Case], patients: Sequence[int], splits: list[str], share: float, seed: int
) -> list[str]:
    """Reserve training patients: `share` of all, and enough to set thresholds; none if they cannot be spared."""
    training = [
        (case.label, patient) for case, patient, split in zip(cases, patients, splits, strict=True) if split == "train"
    ]
    count = len({patient for _, patient in training})
    wanted = max(LEAST_CALIBRATION_PATIENTS, round(share * len(set(patients))))
    if "calibration" in splits or not share or count < 3 * LEAST_CALIBRATION_PATIENTS:
        return splits
    generator, reserved = np.random.default_rng(seed), set[int]()
    groups = [[patient for _, patient in group] for group in grouped(sorted(set(training)), lambda pair: pair[0])]
    for group in sorted(groups, key=len):
        quota = max(LEAST_CALIBRATION_PATIENTS_A_CLASS, math.ceil(wanted * len(group) / count))
        free = [patient for patient in generator.permutation(group).tolist() if patient not in reserved]
        reserved.update(free[: max(0, quota - (len(group) - len(free)))])
    if any(2 * len(reserved.intersection(group)) > len(group) for group in groups):
        return splits
    return ["calibration" if patient in reserved else split for patient, split in zip(patients, splits, strict=True)]


def with_validation_halved(cases: Sequence[Case], patients: Sequence[int], splits: list[str], seed: int) -> list[str]:
    """For choosing settings: one half of the validation patients takes the place of the test patients."""
    held = np.array(splits) == "validation"
    labels = np.unique([case.label for case in cases], return_inverse=True)[1]
    halves = patient_folds(labels, np.array(patients), held, 2, seed)
    for label in sorted({case.label for case in cases}):
        if not {half for case, half in zip(cases, halves, strict=True) if case.label == label} >= {0, 1}:
            raise InputError(
                f"Class {label!r} has too few validation patients for a sweep, which needs some in each half. "
                "Raise the second share of --split, or add patients."
            )
    return [
        "unused" if split == "test" else "test" if half == 1 else split
        for split, half in zip(splits, halves, strict=True)
    ]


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
