"""`pneumonia-ct inspect`: what would be scored or skipped, and why, and the audit of a labelled set. No model."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from custom.data.discovery import scans_to_score
from custom.data.labels import MAX_CLASSES, Case, label_file_in, read_labelled_set
from custom.data.patients import patients_by_class
from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Rejected, Scan
from custom.errors import InputError
from custom.parallel import default_threads, map_ahead

PREPROCESSING = ScanPreprocessing(size=64, slices=96)  # decodes what scoring would
AUDITED_SLICES = 12


def inspect_folder(location: Path, takes: str, source: Path | None = None) -> None:
    _list_scans(location.parent if _is_label_file(location) else location, takes)
    if (cases := _labelled_cases(location, required=source is not None)) is not None:
        _audit(cases, read_labelled_set(source).cases if source else [])


def _list_scans(location: Path, takes: str) -> None:
    root, scans = scans_to_score(location, takes)

    def verdict(scan: Scan) -> tuple[str, str]:
        try:
            doubts = PREPROCESSING(scan, expect=takes).doubts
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


def _audit(cases: Sequence[Case], examples: Sequence[Case]) -> None:
    from custom.evaluation.audit import Audit, Examined, examine  # slow to import

    preprocessing = ScanPreprocessing(PREPROCESSING.size, AUDITED_SLICES)

    def examined(case: Case) -> Examined | None:
        try:
            return examine(case, preprocessing(case.scan))
        except Rejected:
            return None

    target, source = (list(filter(None, map_ahead(examined, some, default_threads()))) for some in (cases, examples))
    if target:
        audit = Audit(target, source)
        rows = [f"{one.accuracy:.2f} (chance {one.chance:.2f})  {one.feature}" for one in audit.shortcuts]
        table = ["", "Balanced accuracy from trivial features, on held-out patients:", *rows] if rows else []
        print(*map(_printable, [*table, "", *audit.text(len(audit.duplicates)).split("\n")]), sep="\n")


def _printable(text: str) -> str:
    """A file name must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
