"""`pneumonia-ct inspect`: what would be scored or skipped, and why, and the audit of a labelled set. No model."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from custom.data.discovery import scans_to_score
from custom.data.labels import MAX_CLASSES, Case, label_file_in, read_labelled_set
from custom.data.patients import patients_by_class
from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Rejected, Scan
from custom.errors import InputError
from custom.parallel import map_in_processes

PREPROCESSING = ScanPreprocessing(size=64, slices=96)  # decodes what scoring would


def inspect_folder(location: Path, takes: str, source: Path | None = None) -> None:
    folder = location.parent if _is_label_file(location) else location
    try:
        cases = _labelled_cases(location, required=source is not None) or []
    except InputError:
        _list_scans(folder, takes, [])  # which helps to mend the labels
        raise
    if cases:
        _audit()  # once, and not in each process
    examined = _list_scans(folder, takes, cases)
    if target := _examine(cases, examined):
        _print_audit(target, _examine(read_labelled_set(source).cases if source else [], {}))


def _list_scans(location: Path, takes: str, cases: Sequence[Case]) -> dict[Hashable, Any]:
    """Returns what the audit needs of those `cases` that it decoded, so that none is decoded twice."""
    root, scans = scans_to_score(location, takes)
    case_of, counts, examined = {_key(case.scan): case for case in cases}, Counter[str](), {}
    print("status   slices  scan", flush=True)
    with map_in_processes(partial(_verdict, takes), [(scan, case_of.get(_key(scan))) for scan in scans]) as verdicts:
        for scan, (status, reason, examined[_key(scan)]) in zip(scans, verdicts, strict=True):
            counts[status] += 1
            description = f"  [{scan.description}]" if scan.description else ""
            print(_printable(f"{status:<8} {scan.slice_count or '':>6}  {scan.name(root)}{description}"))
            if reason:
                print(_printable(f"{'':17}  {reason}"))
    print(
        f"\n{counts['score'] + counts['review']} would be scored ({counts['review']} of them for review), "
        f"{counts['skipped']} skipped, {counts['failed']} unreadable."
    )
    return examined


def _key(scan: Scan) -> Hashable:
    return scan.identity(), scan.slice_count


def _verdict(takes: str | None, item: tuple[Scan, Case | None]) -> tuple[str, str, Any]:
    """A scan's status, the reason, and what the audit needs of its case."""
    scan, case = item
    try:
        prepared = PREPROCESSING(scan, takes)
    except Rejected as rejection:
        return rejection.status, str(rejection), None
    examined = case and _audit().examine(case, prepared)
    return "review" if prepared.doubts else "score", "; ".join(prepared.doubts), examined


def _examine(cases: Sequence[Case], known: dict[Hashable, Any]) -> list[Any]:
    missing = [(case.scan, case) for case in cases if not known.get(_key(case.scan))]
    with map_in_processes(partial(_verdict, None), missing) as verdicts:
        known = known | {_key(scan): verdict[2] for (scan, _), verdict in zip(missing, verdicts, strict=True)}
    return [one._replace(case=case) for case in cases if (one := known[_key(case.scan)])]


def _print_audit(target: Sequence[Any], source: Sequence[Any]) -> None:
    audit = _audit().Audit(target, source)
    rows = [f"{one.accuracy:.2f} (chance {one.chance:.2f})  {one.feature}" for one in audit.shortcuts]
    table = ["", "Balanced accuracy from trivial features, on held-out patients:", *rows] if rows else []
    print(*map(_printable, [*table, "", *audit.text(len(audit.duplicates)).split("\n")]), sep="\n")


def _audit() -> ModuleType:
    """It is slow to import, and a folder with no labels does without."""
    return import_module("custom.evaluation.audit")


def _labelled_cases(location: Path, required: bool) -> list[Case] | None:
    """Folders pass for classes only if each holds several patients, which those of a hospital's export do not."""
    if required or _is_label_file(location) or (location.is_dir() and label_file_in(location)):
        return read_labelled_set(location).cases
    if not location.is_dir() or not 2 <= sum(entry.is_dir() for entry in location.iterdir()) <= MAX_CLASSES:
        return None
    try:
        cases = read_labelled_set(location).cases
    except InputError:
        return None
    return cases if min(patients_by_class(cases).values()) >= 3 else None


def _is_label_file(location: Path) -> bool:
    return location.is_file() and location.suffix.casefold() in (".csv", ".json")


def _printable(text: str) -> str:
    """A file name must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
