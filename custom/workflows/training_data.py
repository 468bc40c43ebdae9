"""Gather, check, preprocess and split the data of a training run."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from custom.data.batches import CachedCases
from custom.data.cache import Entry, ScanCache
from custom.data.label_map import label_meanings, unmapped_notice, unusable
from custom.data.labels import MAX_CLASSES, Case, LabelledSet, read_labelled_set
from custom.data.marks import remembered
from custom.data.patients import patient_numbers, patients_by_class
from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Failed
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
from custom.workflows.folders import TrainingFolders
from custom.workflows.preparation import audited, refuse_unreadable, report_left_out, require_classes, usable_cases
from custom.workflows.settings import TrainingSettings

logger = logging.getLogger(__name__)
SCREENING_SCANS = 128
SOURCE_SLICE_WORTH, MOST_TRANSFER_WEIGHT = 2.0, 3.0


class FoundData:
    """The target set and the source set, known from their headers alone."""

    def __init__(
        self,
        folders: TrainingFolders,
        method: dict[str, Any],
        normal_class: str | None,
        label_map: dict[str, list[str]],
    ) -> None:
        folders.generate_if_asked()
        self.target = _read(folders.dataset, "The target set")
        self.source = _read(folders.source, "The source set") if method["uses_source"] and folders.source else None
        self.classes = self.target.classes
        if len(self.classes) < 2:
            raise InputError(f"The target set has one class, {self.classes[0]!r}. A classifier needs two or more.")
        if self.source is not None and len(self.source.classes) < 2:
            raise InputError(
                f"The source set has one class, {self.source.classes[0]!r}. A model would then tell the classes "
                "apart by where a picture came from, and the weights have nothing to learn. Add examples of a "
                "second class, such as normal scans, or use --method nosrc."
            )
        self.normal_class = _normal_class(self.classes, normal_class)
        self.normal = None if self.normal_class is None else self.classes.index(self.normal_class)
        self.takes = "volumes" if self.target.holds_volumes else "slices"
        self.source_classes = self.source.classes if self.source else []
        source_normal = _normal_class(self.source_classes, None)
        self.source_normal = None if source_normal is None else self.source_classes.index(source_normal)
        self.source_holds_volumes = self.source is not None and self.source.holds_volumes
        self.phantom = any(case.scan.phantom for case in self.target.cases)
        self.meanings = label_meanings(self.source_classes, self.classes, label_map) if self.source else None
        needs_map = self.meanings is not None and method["maps_labels"]
        self.unmapped = unusable(self.source_classes, self.meanings) if self.meanings is not None and needs_map else []
        self.trains_on_source = self.unmapped != self.source_classes
        if self.unmapped:
            logger.warning("%s", unmapped_notice(self.unmapped, self.classes))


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

        held_out = _tags_of_held_out(self.cases)
        kept = [
            row
            for row, (example, copies) in enumerate(zip(examples, self.audit.copied_from, strict=True))
            if {splits[one] for one in copies} <= {"train"} and not held_out & _tags(example)
        ]
        leaks = [examples[row].name for row in sorted({*range(len(examples))} - {*kept})]
        report_left_out(
            [f"{name}: it duplicates a held-out scan, or shares its patient" for name in leaks], "The source set"
        )
        examples, source_entries = [examples[row] for row in kept], [source_entries[row] for row in kept]
        require_classes(examples, found.source_classes)
        self.source = CachedCases(examples, found.source_classes, source_cache) if found.source else None
        self.counts |= {"source_examples": len(examples)} if examples else {}
        trained_on = [entry for entry, split in zip(entries, splits, strict=True) if split in parts[0]]
        self.transfer_weight = _transfer_weight(settings, trained_on, source_entries)
        self.counts |= {"transfer_weight": self.transfer_weight} if examples else {}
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


def _tags_of_held_out(cases: Sequence[Case]) -> set[str]:
    """A tag that training patients have too is an anonymiser's placeholder."""
    training, others = (
        {tag for case in cases if (case.split == "train") == trains for tag in _tags(case)} for trains in (True, False)
    )
    return others - training


def _read(location: Path, title: str) -> LabelledSet:
    labelled = read_labelled_set(location)
    if len(labelled.classes) > MAX_CLASSES:
        raise InputError(f"{title} has over {MAX_CLASSES} classes. Its folders must be classes, not patients.")
    problems = [
        f"{case.name}: {case.scan.rejection or case.scan.doubts[-1]}"
        for case in labelled.cases
        if isinstance(case.scan.rejection, Failed) or case.scan.damaged
    ]
    refuse_unreadable(problems, title)
    return labelled


def _refuse_patients_as_classes(examples: list[Case]) -> None:
    """Class names go to MLflow, so a folder per patient must not pass for a folder per class."""
    if lone := sorted(label for label, count in patients_by_class(examples).items() if count == 1):
        raise InputError(
            f"Source class {lone[0]!r} has one patient. The source's folders must be classes, not patients. "
            "If its patients share a DICOM patient ID, give each a folder within the class."
        )


def _normal_class(classes: list[str], given: str | None) -> str | None:
    names = ("normal", "healthy") if given is None else (str(given).casefold(),)
    found = next((name for name in classes if name.casefold() in names), None)
    if given is not None and found is None:
        raise InputError(f"--normal_class {given} is not a class. Choose from: {', '.join(classes)}.")
    return found
