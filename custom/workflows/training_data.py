"""Preprocess, audit and split the data of a training run."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from custom.data.batches import CachedCases
from custom.data.cache import Entry, ScanCache
from custom.data.labels import Case
from custom.data.marks import remembered
from custom.data.patients import patient_numbers, patients_by_class
from custom.data.preprocessing import ScanPreprocessing
from custom.data.splits import (
    SPLITS,
    patient_folds,
    split_by_patient,
    train_on_straddling_duplicates,
    with_calibration_part,
    with_validation_halved,
)
from custom.errors import InputError
from custom.files import csv_bytes, digest, write_bytes
from custom.networks.model_file import require_normal_class
from custom.workflows.found_data import FoundData
from custom.workflows.preparation import audited, report_left_out, require_classes, usable_cases
from custom.workflows.settings import TrainingSettings

logger = logging.getLogger(__name__)
SCREENING_SCANS = 128
SOURCE_SLICE_WORTH, MOST_TRANSFER_WEIGHT = 2.0, 3.0


class TrainingData:
    """`train`, `validation`, `calibration`, `test` and `source`, read from the cache. Patients become numbers."""

    def __init__(
        self, found: FoundData, cache_dir: Path, preprocessing: ScanPreprocessing, settings: TrainingSettings
    ) -> None:
        require_normal_class(found.normal_class, settings.target_sensitivity)
        cache = ScanCache(cache_dir, preprocessing, expect=found.takes)
        source_cache = ScanCache(cache_dir, preprocessing)  # outside images need not look like chests
        self.root, cases, self.unmapped = found.target.root, found.target.cases, found.unmapped
        split_by_patient(cases, patient_numbers(cases), settings.split, settings.seed)  # fail before decoding
        self.cases, entries = usable_cases(cases, found.classes, cache, "The target set")
        outside = found.source.cases if found.source else []
        examples, source_entries = usable_cases(outside, found.source_classes, source_cache, "The source set")
        _refuse_patients_as_classes(examples)
        self.audit = audited(self.cases, cache, examples, source_cache)

        contents = [entry.content for entry in entries]
        splits = self._split(contents, settings)
        parts = [SPLITS[: 1 + settings.train_on_validation], ["validation"], ["test"], ["calibration"]]
        self.train, self.validation, self.test, reserved = (
            CachedCases([case for case in self.cases if case.split in part], found.classes, cache) for part in parts
        )
        self.calibration = reserved if len(reserved) else None
        # Curves alone come from the calibration patients: no epoch is chosen by them.
        self.watched_split = "calibration" if settings.train_on_validation else "validation"
        self.watched = self.calibration if settings.train_on_validation else self.validation
        self.counts: dict[str, float] = {f"{split}_scans": count for split, count in Counter(splits).items()}
        self.counts["patients"] = len({case.patient for case in self.cases})
        logger.info(
            "%d patients; %d training, %d validation, %d calibration and %d test scans; classes: %s.%s",
            self.counts["patients"],
            *map(splits.count, ("train", "validation", "calibration", "test")),
            ", ".join(found.classes),
            " The validation scans are trained on too." * settings.train_on_validation,
        )

        kept = self._without_leaks(examples)
        examples, source_entries = [examples[row] for row in kept], [source_entries[row] for row in kept]
        require_classes(examples, found.source_classes)
        self.source = CachedCases(examples, found.source_classes, source_cache) if found.source else None
        trained_on = [entry for entry, split in zip(entries, splits, strict=True) if split in parts[0]]
        self.transfer_weight = _transfer_weight(settings, trained_on, source_entries)
        self.counts |= {"source_examples": len(examples), "transfer_weight": self.transfer_weight} if examples else {}
        self.learned = [entry for entry, split in zip(entries, splits, strict=True) if split not in ("test", "unused")]
        self.learned += source_entries
        contents += [entry.content for entry in source_entries]
        self.fingerprint = digest(contents, splits, [case.label for case in (*self.cases, *examples)])

    def _split(self, contents: list[str], settings: TrainingSettings) -> list[str]:
        patients = patient_numbers(self.cases, contents, self.audit.pairs)
        if settings.fold is not None:
            fold, count = settings.fold
            labels = np.unique([case.label for case in self.cases], return_inverse=True)[1]
            folds = patient_folds(labels, np.array(patients), labels >= 0, count, settings.seed)
            for case, own in zip(self.cases, folds, strict=True):
                case.split = "test" if own == fold else "train"
        train_on_straddling_duplicates(self.cases, patient_numbers(self.cases, contents), patients)
        splits = split_by_patient(self.cases, patients, settings.split, settings.seed)
        splits = with_calibration_part(self.cases, patients, splits, settings.calibration_share, settings.seed)
        if settings.tuning:
            splits = with_validation_halved(self.cases, patients, splits, settings.seed)
        for case, patient, split in zip(self.cases, patients, splits, strict=True):
            case.patient, case.split = f"patient-{patient:04d}", split
        return splits

    def _without_leaks(self, examples: Sequence[Case]) -> list[int]:
        """The rows of the source examples that tell nothing of a held-out patient."""
        training, others = (
            {tag for case in self.cases if (case.split == "train") == trains for tag in _tags(case)}
            for trains in (True, False)
        )
        held_out = others - training  # a tag in both is an anonymiser's placeholder
        leaks = [
            any(self.cases[row].split != "train" for row in copies) or bool(held_out & _tags(example))
            for example, copies in zip(examples, self.audit.copied_from, strict=True)
        ]
        names = [example.name for example in compress(examples, leaks)]
        report_left_out(
            [f"{name}: it duplicates a held-out scan, or shares its patient" for name in names], "The source set"
        )
        return [row for row, leak in enumerate(leaks) if not leak]

    def for_screening(self, preprocessing: ScanPreprocessing) -> tuple[CachedCases, CachedCases]:
        """Some training scans and the source set, drawn another way."""
        assert self.source is not None
        cache = ScanCache(self.train.cache.folder, preprocessing)
        sample = self.train.data[:: -(-len(self.train) // SCREENING_SCANS)]
        sets = []
        for cases, title in ((list(sample), "The target set"), (list(self.source.data), "The source set")):
            usable_cases(cases, [], cache, title)
            sets.append(CachedCases(cases, sorted({case.label for case in cases}), cache))
        return sets[0], sets[1]

    def seen(self, earlier: str) -> str:
        return remembered(earlier, (entry.marks for entry in self.learned))


def write_split(path: Path, cases: Sequence[Case]) -> None:
    rows = dict.fromkeys((case.name, case.label, case.patient, case.split) for case in cases)
    write_bytes(path, csv_bytes([("path", "label", "patient", "split"), *rows]))


def _transfer_weight(settings: TrainingSettings, target: Sequence[Entry], source: Sequence[Entry]) -> float:
    """Unless it is given, it follows the sets' sizes, so that a few outside images cannot outvote a large target."""
    if settings.transfer_weight is not None:
        return settings.transfer_weight
    own, outside = (sum(min(entry.slices, settings.slices) for entry in entries) for entries in (target, source))
    return min(MOST_TRANSFER_WEIGHT, SOURCE_SLICE_WORTH * outside / own)


def _tags(case: Case) -> set[str]:
    return {case.scan.patient_key, case.scan.study_uid} - {""}


def _refuse_patients_as_classes(examples: list[Case]) -> None:
    """Class names go to MLflow, so a folder per patient must not pass for a folder per class."""
    if lone := sorted(label for label, count in patients_by_class(examples).items() if count == 1):
        raise InputError(
            f"Source class {lone[0]!r} has one patient. The source's folders must be classes, not patients. "
            "If its patients share a DICOM patient ID, give each a folder within the class."
        )
