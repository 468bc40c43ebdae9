"""`pneumonia-ct inspect`: what would be scored or skipped, and why, with no model."""

from collections import Counter
from pathlib import Path

from custom.data.discovery import scans_to_score
from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Rejected, Scan
from custom.parallel import default_threads, map_ahead


def inspect_folder(location: Path, takes: str) -> None:
    root, scans = scans_to_score(location, takes)
    preprocessing = ScanPreprocessing(size=32, slices=32, window=(-1350, 150))  # decodes what `full` would

    def verdict(scan: Scan) -> tuple[str, str]:
        try:
            doubts = preprocessing(scan, expect=takes).doubts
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


def _printable(text: str) -> str:
    """A file name must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
