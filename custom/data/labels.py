"""A labelled set: a folder per class, or a file that lists the scans."""

import os
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from custom.data.discovery import SYSTEM_FOLDERS, find_scans
from custom.data.formats.images import ImageScan
from custom.data.grouping import grouped, natural_order
from custom.data.label_files import SPLIT_NAMES, LabelRow, plain_form, read_label_file
from custom.data.scan import MIN_VOLUME_SLICES, Scan
from custom.errors import InputError

LABEL_FILES = ("labels.csv", "datalist.json", "dataset.json")
MAX_CLASSES = 50


@dataclass
class Case:
    """
    Attributes:
        name: the scan's path relative to its set.
        patient: what the user calls the patient, if anything.
        split: as the user wrote it, until the set is split.
    """

    scan: Scan
    name: str
    label: str
    patient: str = ""
    split: str = ""
    where: str = field(default="", compare=False)


@dataclass
class LabelledSet:
    root: Path
    cases: list[Case]

    @property
    def classes(self) -> list[str]:
        return sorted({case.label for case in self.cases}, key=natural_order)

    @property
    def holds_volumes(self) -> bool:
        counts = [case.scan.slice_count for case in self.cases if case.scan.rejection is None]
        return not counts or median(counts) >= MIN_VOLUME_SLICES


def read_labelled_set(location: Path) -> LabelledSet:
    """`location`: a folder, or a labels file whose paths are relative to its own folder."""
    label_file = location if location.is_file() else label_file_in(location)
    if label_file is None:
        labelled = LabelledSet(location, _cases_from_folders(location))
    else:
        labelled = LabelledSet(label_file.parent, _cases_from_rows(label_file.parent, read_label_file(label_file)))
    if not labelled.holds_volumes:
        labelled.cases = [
            replace(case, scan=scan, name=scan.name(labelled.root))
            for case in labelled.cases
            for scan in (case.scan.single_slices() if isinstance(case.scan, ImageScan) else [case.scan])
        ]
    _unify_spellings(labelled.cases)
    labelled.cases = sorted(_each_once(labelled.cases), key=lambda case: natural_order(case.name))
    return labelled


def label_file_in(folder: Path) -> Path | None:
    present = {entry.name.casefold(): entry for entry in folder.iterdir()}
    return next((present[name] for name in LABEL_FILES if name in present), None)


def _cases_from_folders(root: Path) -> list[Case]:
    folders = [
        entry
        for entry in sorted(root.iterdir())
        if entry.is_dir() and not entry.name.startswith(".") and entry.name not in SYSTEM_FOLDERS
    ]
    if not folders:
        raise InputError(f"{root} has no class folders and no labels.csv. Put each class in a folder of its own.")
    if all(folder.name.casefold() in SPLIT_NAMES for folder in folders):
        raise InputError(f"The folders in {root} are splits, not classes. Add a labels.csv with path, label and split.")
    cases = []
    for folder in folders:
        scans = find_scans(folder, single_images=folder.__eq__)
        if not scans:
            raise InputError(f"The class folder {folder} holds no scans. Fill it or remove it.")
        for scan in scans:
            first = Path(scan.files[0]).relative_to(folder).parts
            patient = first[0] if len(first) > 1 else ""
            cases.append(Case(scan, scan.name(root), folder.name, patient, where=scan.name(root)))
    return cases


def _cases_from_rows(root: Path, rows: list[LabelRow]) -> list[Case]:
    cases = []
    for row in rows:
        typed = row.path.replace("\\", "/")  # macOS also stores accents apart from their letters
        spellings = [row.path, typed, unicodedata.normalize("NFC", typed), unicodedata.normalize("NFD", typed)]
        path = next((Path(os.path.normpath(root / name)) for name in spellings if os.path.exists(root / name)), None)
        if path is None:
            raise InputError(f"{row.where}: {row.path} does not exist. Paths are relative to {root}.")
        scans = find_scans(path)
        if not scans:
            raise InputError(f"{row.where}: {row.path} holds no DICOM, NIfTI or slice images. Correct or remove it.")
        cases += [Case(scan, scan.name(root), row.label, row.patient, row.split, row.where) for scan in scans]
    return cases


def _unify_spellings(cases: list[Case]) -> None:
    for alike in grouped(cases, lambda case: plain_form(case.label)):
        spelling = Counter(sorted(case.label for case in alike)).most_common(1)[0][0]
        for case in alike:
            case.label = spelling


def _each_once(cases: list[Case]) -> list[Case]:
    unique = []
    for first, *others in grouped(cases, lambda case: case.scan.identity()):
        for other in others:
            if other != replace(first, scan=other.scan):
                raise InputError(f"{first.where} and {other.where} list the same scan differently. Remove one.")
        unique.append(first)
    return unique
