"""Gather, check, preprocess and split the data of a training run."""

import logging
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from custom.data.batches import CachedCases
from custom.data.cache import ScanCache
from custom.data.labels import Case, LabelledSet, read_labelled_set
from custom.data.patients import patient_numbers
from custom.data.phantom_sets import write_training_phantoms
from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Failed, Rejected, Skipped
from custom.data.splits import SPLITS, split_by_patient
from custom.errors import InputError, listed
from custom.files import csv_bytes, digest, write_bytes
from custom.parallel import default_threads, map_ahead
from custom.workflows.folders import TrainingFolders
from custom.workflows.settings import TrainingSettings

logger = logging.getLogger(__name__)
MAX_CLASSES = 50


class FoundData:
    """The target set and the source set, known from their headers alone."""

    def __init__(self, folders: TrainingFolders, uses_source: bool, normal_class: str | None) -> None:
        if folders.generated:
            logger.info("No --dataset_dir was given: training on generated phantom scans, at a small size.")
            write_training_phantoms(folders.dataset.parent)
        self.target = _read(folders.dataset, "The target set")
        self.source = _read(folders.source, "The source set") if uses_source and folders.source else None
        self.classes = self.target.classes
        if len(self.classes) < 2:
            raise InputError(f"The target set has one class, {self.classes[0]!r}. A classifier needs two or more.")
        if self.source is not None and len(self.source.classes) < 2:
            raise InputError(
                f"The source set has one class, {self.source.classes[0]!r}. Its cross-entropy is then always zero, so "
                "stage I and the weights have nothing to learn. Add examples of a second class, such "
                "as normal scans, or use --method nosrc."
            )
        self.normal_class = _normal_class(self.classes, normal_class)
        self.takes = "volumes" if self.target.holds_volumes else "slices"
        self.source_classes = self.source.classes if self.source else []
        self.source_holds_volumes = self.source is not None and self.source.holds_volumes
        self.phantom = any(case.scan.phantom for case in self.target.cases)


class TrainingData:
    """`train`, `validation`, `test` and `source`, read from the cache. Each case's patient becomes a number."""

    def __init__(
        self, found: FoundData, cache_dir: Path, preprocessing: ScanPreprocessing, settings: TrainingSettings
    ) -> None:
        cache = ScanCache(cache_dir, preprocessing, expect=found.takes)
        self.root, self.cases = found.target.root, found.target.cases
        split_by_patient(self.cases, patient_numbers(self.cases), settings.split, settings.seed)  # fail before decoding
        self.cases, contents = _preprocess(self.cases, cache, "The target set")
        patients = patient_numbers(self.cases, contents)
        splits = split_by_patient(self.cases, patients, settings.split, settings.seed)
        for case, patient, split in zip(self.cases, patients, splits, strict=True):
            case.patient, case.split = f"patient-{patient:04d}", split
        _require_classes(self.cases, found.classes)
        self.train, self.validation, self.test = (
            CachedCases([case for case in self.cases if case.split == split], found.classes, cache) for split in SPLITS
        )
        self.counts = {f"{split}_scans": count for split, count in Counter(splits).items()}
        self.counts["patients"] = len(set(patients))
        logger.info(
            "%d patients; %d training, %d validation and %d test scans; classes: %s.",
            *(self.counts["patients"], len(self.train), len(self.validation), len(self.test), ", ".join(found.classes)),
        )
        self.fingerprint = digest(contents, [(case.label, case.split) for case in self.cases])

        self.source: CachedCases | None = None
        if found.source is not None:
            cache = ScanCache(cache_dir, preprocessing)  # outside images need not look like chests
            examples, source_contents = _preprocess(found.source.cases, cache, "The source set")
            _require_classes(examples, found.source.classes)
            _refuse_patients_as_classes(examples)
            self.source = CachedCases(examples, found.source.classes, cache)
            self.counts["source_examples"] = len(examples)
            self.fingerprint = digest(self.fingerprint, source_contents, self.source.labels.tolist())

    def write_split(self, path: Path) -> None:
        rows = dict.fromkeys((case.name, case.label, case.patient, case.split) for case in self.cases)
        write_bytes(path, csv_bytes([("path", "label", "patient", "split"), *rows]))


def _read(location: Path, title: str) -> LabelledSet:
    labelled = read_labelled_set(location)
    if len(labelled.classes) > MAX_CLASSES:
        raise InputError(f"{title} has over {MAX_CLASSES} classes. Its folders must be classes, not patients.")
    problems = [
        f"{case.name}: {case.scan.rejection or case.scan.doubts[-1]}"
        for case in labelled.cases
        if isinstance(case.scan.rejection, Failed) or case.scan.damaged
    ]
    _refuse_unreadable(problems, title)
    return labelled


def _preprocess(cases: list[Case], cache: ScanCache, title: str) -> tuple[list[Case], list[str]]:
    """The cases that can be trained on, and a digest of each one's pixels."""

    def fill(case: Case) -> str | Rejected:
        try:
            return cache.fill(case.scan)
        except Rejected as rejection:
            return type(rejection)(str(rejection))  # without the traceback, which holds pixels

    filling = map_ahead(fill, cases, default_threads())
    outcomes = list(tqdm(filling, "Preprocessing", len(cases), unit=" scans", delay=2, leave=False))
    paired = list(zip(cases, outcomes, strict=True))
    _refuse_unreadable([f"{case.name}: {why}" for case, why in paired if isinstance(why, Failed)], title)
    if left_out := [f"{case.name}: {why}" for case, why in paired if isinstance(why, Skipped)]:
        logger.warning("%s has %d item(s) that are left out:%s", title, len(left_out), listed(left_out))
    usable = [(case, content) for case, content in paired if isinstance(content, str)]
    return [case for case, _ in usable], [content for _, content in usable]


def _refuse_unreadable(problems: list[str], title: str) -> None:
    if problems:
        raise InputError(f"{title} has unreadable scans. Copy them again or remove them:{listed(problems)}")


def _require_classes(cases: list[Case], classes: list[str]) -> None:
    if empty := sorted(set(classes) - {case.label for case in cases}):
        raise InputError(f"Class {empty[0]!r} has no usable scans. Add some or remove the class.")


def _refuse_patients_as_classes(examples: list[Case]) -> None:
    """Class names go to MLflow, so a folder per patient must not pass for a folder per class."""
    pairs = {(case.label, patient) for case, patient in zip(examples, patient_numbers(examples), strict=True)}
    patients = Counter(label for label, _ in pairs)
    if lone := sorted(label for label, count in patients.items() if count == 1):
        raise InputError(
            f"Source class {lone[0]!r} has one patient. The source's folders must be classes, not patients."
        )


def _normal_class(classes: list[str], given: str | None) -> str | None:
    names = ("normal", "healthy") if given is None else (str(given).casefold(),)
    found = next((name for name in classes if name.casefold() in names), None)
    if given is not None and found is None:
        raise InputError(f"--normal_class {given} is not a class. Choose from: {', '.join(classes)}.")
    return found
