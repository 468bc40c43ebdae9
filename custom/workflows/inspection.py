"""`pneumonia-ct inspect`: what would be scored or skipped, and why, and the audit of a labelled set. No model."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from custom.data.discovery import scans_to_score
from custom.data.labels import MAX_CLASSES, Case, label_file_in, read_labelled_set
from custom.data.patients import patients_by_class
from custom.data.preprocessing import Prepared, ScanPreprocessing
from custom.data.scan import Rejected, Scan
from custom.errors import InputError
from custom.parallel import default_threads, map_ahead

PREPROCESSING = ScanPreprocessing(size=64, slices=96)  # decodes what scoring would


def inspect_folder(location: Path, takes: str, source: Path | None = None) -> None:
    folder = location.parent if _is_label_file(location) else location
    try:
        cases = _labelled_cases(location, required=source is not None)
    except InputError:
        _list_scans(folder, takes, PREPROCESSING)  # which helps to mend the labels
        raise
    examiner = _Examiner(cases) if cases else None
    _list_scans(folder, takes, examiner.prepare if examiner else PREPROCESSING)
    if examiner:
        examiner.print_audit(read_labelled_set(source).cases if source else [])


def _list_scans(location: Path, takes: str, prepare: Callable[[Scan, str], Prepared]) -> None:
    root, scans = scans_to_score(location, takes)

    def verdict(scan: Scan) -> tuple[str, str]:
        try:
            doubts = prepare(scan, takes).doubts
        except Rejected as rejection:
            return rejection.status, str(rejection)
        return "review" if doubts else "score", "; ".join(doubts)

    counts = Counter[str]()
    print("status   slices  scan")
    for scan, (status, reason) in zip(scans, map_ahead(verdict, scans, default_threads()), strict=True):
        counts[status] += 1
        description = f"  [{scan.description}]" if scan.description else ""
        print(_printable(f"{status:<8} {scan.slice_count or '':>6}  {scan.name(root)}{description}"))
        if reason:
            print(_printable(f"{'':17}  {reason}"))
    print(
        f"\n{counts['score'] + counts['review']} would be scored ({counts['review']} of them for review), "
        f"{counts['skipped']} skipped, {counts['failed']} unreadable."
    )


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


class _Examiner:
    """Keeps what the audit needs of each case that the listing decodes, so that none is decoded twice."""

    def __init__(self, cases: Sequence[Case]) -> None:
        from custom.evaluation import audit  # slow to import

        self.audit, self.cases, self.kept = audit, cases, dict[int, Any]()
        self.case_of = {(case.scan.identity(), case.scan.slice_count): case for case in cases}

    def prepare(self, scan: Scan, takes: str) -> Prepared:
        prepared = PREPROCESSING(scan, takes)
        if case := self.case_of.get((scan.identity(), scan.slice_count)):
            self.kept[id(case)] = self.audit.examine(case, prepared)
        return prepared

    def print_audit(self, examples: Sequence[Case]) -> None:
        target, source = (
            list(filter(None, map_ahead(self._examined, some, default_threads()))) for some in (self.cases, examples)
        )
        if target:
            audit = self.audit.Audit(target, source)
            rows = [f"{one.accuracy:.2f} (chance {one.chance:.2f})  {one.feature}" for one in audit.shortcuts]
            table = ["", "Balanced accuracy from trivial features, on held-out patients:", *rows] if rows else []
            print(*map(_printable, [*table, "", *audit.text(len(audit.duplicates)).split("\n")]), sep="\n")

    def _examined(self, case: Case) -> Any:
        try:
            return self.kept.get(id(case)) or self.audit.examine(case, PREPROCESSING(case.scan))
        except Rejected:
            return None


def _printable(text: str) -> str:
    """A file name must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
