"""Walk a tree and find the scans in it by content."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from custom.data.formats import images
from custom.data.formats.dicom_header import Frame
from custom.data.formats.dicom_series import dicom_scans
from custom.data.formats.recognition import Damaged, cause_of, recognise
from custom.data.grouping import grouped, natural_order
from custom.data.scan import MIN_VOLUME_SLICES, Failed, Scan, rejected_file, unreadable
from custom.errors import InputError
from custom.parallel import map_in_processes

MAX_DEPTH = 64
SYSTEM_FOLDERS = {"__MACOSX", ".git", ".ipynb_checkpoints", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
FILES_A_TASK = 250


def find_scans(root: Path, single_images: Callable[[Path], bool] = lambda folder: False) -> list[Scan]:
    """Every scan and every rejected item at or below `root`, in natural order of their paths.

    Args:
        root: a folder or one file.
        single_images: whether the pictures in a folder are one case each, rather than one stack.
    """
    scans: list[Scan] = []
    files = list(_walk(root, scans)) if root.is_dir() else [str(root)]
    tasks = [files[start : start + FILES_A_TASK] for start in range(0, len(files), FILES_A_TASK)]
    found: dict[type, list[Any]] = defaultdict(list)
    with map_in_processes(recognise, tasks) as results:
        for items in tqdm(
            results, "Reading headers", len(tasks), False, unit=" files", unit_scale=FILES_A_TASK, delay=2
        ):
            for item in items:
                found[Scan if isinstance(item, Scan) else type(item)].append(item)
    scans += [*found[Scan], *dicom_scans(found[Frame])]
    for pictures in grouped(found[images.Picture], lambda picture: os.path.dirname(picture.file)):
        group = images.single_image_scans if single_images(Path(pictures[0].file).parent) else images.image_scans
        scans += group(pictures)
    scans += _account_for(found[Damaged], scans)
    return sorted(scans, key=lambda scan: (natural_order(str(scan.path)), scan.series_uid, scan.description))


def scans_to_score(location: Path, takes: str) -> tuple[Path, list[Scan]]:
    """The folder that paths are relative to, and its scans as a model that takes "volumes" or "slices" sees them."""
    scans = find_scans(location, single_images=lambda folder: takes == "slices")
    if not scans:
        raise InputError(f"{location} holds no DICOM, NIfTI or slice images. Check the path.")
    return location if location.is_dir() else location.parent, scans


def _walk(root: Path, problems: list[Scan]) -> Iterator[str]:
    """Each folder is listed once, however many links lead to it, and under its real name if that is in the tree."""
    pending, linked, seen = deque([(root, 0)]), deque[tuple[Path, int]](), set()
    while pending or linked:
        folder, depth = (pending or linked).popleft()
        try:
            state = folder.stat()
            if (state.st_dev, state.st_ino) in seen:
                continue
            seen.add((state.st_dev, state.st_ino))
            if depth > MAX_DEPTH:
                raise OSError(0, f"it is nested more than {MAX_DEPTH} folders deep")
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            problems.append(rejected_file(str(folder), unreadable(str(folder), cause_of(error))))
            continue
        for entry in entries:
            is_link = entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():
                if entry.name not in SYSTEM_FOLDERS:
                    (linked if is_link else pending).append((Path(entry), depth + 1))
            elif os.path.isfile(entry) or not os.path.exists(entry) if is_link else entry.is_file():
                yield entry.path  # a broken link is reported; a pipe or device would block for ever


def _account_for(damaged: list[Damaged], scans: list[Scan]) -> list[Scan]:
    """A damaged file casts doubt on the stacks beside it. Those with none there are returned as failures."""
    by_folder = {
        os.path.dirname(some[0].file): some for some in grouped(damaged, lambda item: os.path.dirname(item.file))
    }
    explained = set()
    for scan in scans:
        if damaged and scan.rejection is None and len(scan.files) >= MIN_VOLUME_SLICES:
            for folder in sorted({*map(os.path.dirname, scan.files)} & by_folder.keys()):
                scan.doubts += [item.reason for item in by_folder[folder][:3]]
                scan.damaged = True
                explained.add(folder)
    return [rejected_file(file, Failed(reason)) for file, reason in damaged if os.path.dirname(file) not in explained]
