"""The one scan in a file or folder, for programs that ask about one scan at a time."""

from pathlib import Path

from custom.data.discovery import find_scans
from custom.data.preprocessing import Prepared, ScanPreprocessing
from custom.data.scan import Failed, Rejected, Scan, Skipped


def only_scan(location: Path, preprocessing: ScanPreprocessing, takes: str) -> tuple[Scan, Prepared]:
    """Scouts and the like beside it are passed over. Raises `Rejected` unless exactly one scan can be scored."""
    usable, rejections = list[tuple[Scan, Prepared]](), list[Rejected]()
    for scan in find_scans(location, single_images=lambda folder: takes == "slices"):
        try:
            usable.append((scan, preprocessing(scan, takes)))
        except Rejected as rejection:
            rejections.append(rejection)
        if len(usable) > 1:
            raise Skipped("it holds more than one chest scan: give one series")
    if usable:
        return usable[0]
    raise rejections[0] if rejections else Failed("it holds no DICOM, NIfTI or slice images")
