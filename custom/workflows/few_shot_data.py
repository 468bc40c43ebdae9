"""The labelled cases of few-shot classification and of `adapt`."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from custom.data.batches import CachedCases
from custom.data.cache import ScanCache
from custom.data.episodes import LabelledPool
from custom.data.marks import recognised
from custom.data.patients import patient_numbers
from custom.data.preprocessing import ScanPreprocessing
from custom.data.splits import patient_folds
from custom.errors import InputError
from custom.files import digest
from custom.workflows.found_data import FoundData
from custom.workflows.preparation import audited, usable_cases
from custom.workflows.training_data import write_split

logger = logging.getLogger(__name__)


class FewShotData:
    """A split that the user gave is ignored, since every patient is held out in turn.

    Args:
        seen: the marks of what the starting encoder has learned from.
        test_seen: whether patients among those may be in a test fold.
    """

    def __init__(
        self,
        found: FoundData,
        cache_dir: Path,
        preprocessing: ScanPreprocessing,
        folds: int,
        seed: int,
        seen: str,
        test_seen: bool = False,
    ) -> None:
        self.found, self.preprocessing, self.seen = found, preprocessing, seen
        cache = ScanCache(cache_dir, preprocessing, expect=found.takes)
        cases, entries = usable_cases(found.target.cases, found.classes, cache, "The target set")
        contents, self.marks = [entry.content for entry in entries], [entry.marks for entry in entries]
        self.cases = CachedCases(cases, found.classes, cache)
        self.audit = audited(cases, cache)
        self.labels, self.patients = (
            self.cases.labels.numpy(),
            np.array(patient_numbers(cases, contents, self.audit.pairs)),
        )
        self.pool = LabelledPool(range(len(cases)), self.labels, self.patients)

        familiar = recognised(seen, self.marks, self.patients.tolist())
        self.counts = {"scans": len(cases), "patients": len(set(self.patients))}
        self.counts["patients_seen_by_encoder"] = len(set(self.patients[familiar]))
        self.folds = patient_folds(self.labels, self.patients, test_seen | ~familiar, folds, seed)
        self.fewest_labels = min(map(self._checked_class, range(len(found.classes))))
        self.fingerprint = digest(contents, self.labels.tolist(), self.patients.tolist(), self.folds.tolist())
        logger.info("%(scans)d cases of %(patients)d patients.", self.counts)
        if familiar.any():
            effect = "the accuracies flatter it" if test_seen else "they are in no test fold"
            logger.warning(
                f"The encoder has learned from %(patients_seen_by_encoder)d of them, so {effect}.", self.counts
            )

    def possible_shots(self, shots: Sequence[int]) -> list[int]:
        possible = sorted({count for count in shots if count <= self.fewest_labels})
        limit = f"With a fold held out, the smallest class has {self.fewest_labels} case(s)"
        if not possible:
            raise InputError(f"{limit}. Lower --shots, or add cases.")
        if len(possible) < len(set(shots)):
            logger.info("%s, so more shots than that are not evaluated.", limit)
        return possible

    def write_folds(self, path: Path) -> None:
        for case, patient, fold in zip(self.cases.data, self.patients, self.folds, strict=True):
            case.patient, case.split = f"patient-{patient:04d}", f"fold-{fold + 1}" if fold >= 0 else "train"
        write_split(path, self.cases.data)

    def _checked_class(self, label: int) -> int:
        """The fewest cases of the class that any fold leaves to learn from."""
        name, folds = self.found.classes[label], self.folds[self.labels == label]
        if (folds < 0).all():
            raise InputError(
                f"The encoder has learned from every patient of class {name!r}, and a test fold must be new to it. "
                "Pre-train on other scans, or add patients."
            )
        if not (left := len(folds) - int(np.bincount(folds[folds >= 0]).max())):
            raise InputError(
                f"Class {name!r} has too few patients to hold one out and learn from the rest. Add patients. If "
                "different patients share a DICOM patient ID, give each a folder."
            )
        return left
