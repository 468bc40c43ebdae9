"""Walk a tree and find the scans in it by content."""

import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tqdm import tqdm

from custom.data.formats import images, nifti
from custom.data.formats.dicom_header import Frame, HeaderReader
from custom.data.formats.dicom_series import dicom_scans
from custom.data.grouping import natural_order
from custom.data.scan import MIN_VOLUME_SLICES, Failed, Scan, Skipped, unreadable
from custom.errors import InputError

MAX_DEPTH = 64
SYSTEM_FOLDERS = {"__MACOSX", ".git", ".ipynb_checkpoints", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}
SCAN_ENDINGS = (".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
UNSUPPORTED_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar", ".mha", ".mhd", ".nrrd", ".hdr", ".dcm.gz")
FIRST_DICOM_GROUPS = (b"\x02\x00", b"\x08\x00")


def find_scans(root: Path, single_images: Callable[[Path], bool] = lambda folder: False) -> list[Scan]:
    """Every scan and every rejected item at or below `root`, in natural order of their paths.

    Args:
        root: a folder or one file.
        single_images: whether the pictures in a folder are one case each, rather than one stack.
    """
    finder = _Finder(single_images)
    folders = _walk(root, finder.scans) if root.is_dir() else [(root.parent, [str(root)])]
    with tqdm(desc="Reading headers", unit=" files", delay=2, leave=False) as progress:
        for folder, files in folders:
            finder.read_folder(folder, files)
            progress.update(len(files))
    return finder.finish()


def scans_to_score(location: Path, takes: str) -> tuple[Path, list[Scan]]:
    """The folder that paths are relative to, and its scans as a model that takes "volumes" or "slices" sees them."""
    scans = find_scans(location, single_images=lambda folder: takes == "slices")
    if not scans:
        raise InputError(f"{location} holds no DICOM, NIfTI or slice images. Check the path.")
    return location if location.is_dir() else location.parent, scans


def _walk(root: Path, problems: list[Scan]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, however many links lead to it, and under its real name where it has one in the tree."""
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
            problems.append(Scan(path=folder, files=[str(folder)], rejection=unreadable(str(folder), _cause(error))))
            continue
        files = []
        for entry in entries:
            is_link = entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():
                if entry.name not in SYSTEM_FOLDERS:
                    (linked if is_link else pending).append((Path(entry), depth + 1))
            elif os.path.isfile(entry) or not os.path.exists(entry) if is_link else entry.is_file():
                files.append(entry.path)  # a broken link is reported; a pipe or device would block for ever
        yield folder, files


class _Finder:
    def __init__(self, single_images: Callable[[Path], bool]) -> None:
        self.single_images = single_images
        self.read_header = HeaderReader()
        self.scans: list[Scan] = []
        self.frames: list[Frame] = []
        self.damaged: dict[str, list[tuple[str, Failed]]] = {}

    def read_folder(self, folder: Path, files: Iterable[str]) -> None:
        pictures: list[images.Picture] = []
        for file in files:
            try:
                self._read_file(file, pictures)
            except Exception as error:  # parsers raise anything, and one file must not stop the rest
                failure = Failed(str(error)) if isinstance(error, Failed) else unreadable(file, _cause(error))
                if file.lower().endswith((".nii", ".gz")):
                    self.scans.append(Scan(path=Path(file), files=[file], rejection=failure))
                else:
                    self.damaged.setdefault(os.path.dirname(file), []).append((file, failure))
        group = images.single_image_scans if self.single_images(folder) else images.image_scans
        self.scans += group(pictures)

    def _read_file(self, file: str, pictures: list[images.Picture]) -> None:
        name = os.path.basename(file).lower()
        with open(file, "rb") as stream:
            head = stream.read(4096)
            stream.seek(0)
            compressed = head.startswith(nifti.GZIP_MAGIC)
            if compressed:
                head = zlib.decompressobj(wbits=31).decompress(head, 4096)
            if image_class := nifti.nifti_class(head):
                self.scans.append(nifti.nifti_scan(file, image_class, head, compressed))
            elif not compressed and (head[128:132] == b"DICM" or (head[:2] in FIRST_DICOM_GROUPS and head[3] == 0)):
                self.frames += self.read_header(file, stream)
            elif not compressed and images.MAGIC.match(head):
                pictures.append(images.read_picture_header(file, stream))
            elif name.endswith(UNSUPPORTED_ENDINGS) and not name.startswith("._"):
                reason = Skipped("an archive or an unsupported format: unpack it, or convert it to DICOM or NIfTI")
                self.scans.append(Scan(path=Path(file), files=[file], rejection=reason))
            elif _named_like_a_scan(name, head):
                raise unreadable(file, "it is empty" if not head else "it is damaged or cut short")

    def finish(self) -> list[Scan]:
        """A damaged file casts doubt on the stacks beside it; with none there, it is a failure of its own."""
        scans = [*self.scans, *dicom_scans(self.frames)]
        explained = set()
        for scan in scans:
            if scan.rejection is None and len(scan.files) >= MIN_VOLUME_SLICES:
                for folder in sorted({*map(os.path.dirname, scan.files)} & self.damaged.keys()):
                    scan.doubts += [str(failure) for _, failure in self.damaged[folder][:3]]
                    scan.damaged = True
                    explained.add(folder)
        for folder in self.damaged.keys() - explained:
            scans += [Scan(path=Path(file), files=[file], rejection=why) for file, why in self.damaged[folder]]
        return sorted(scans, key=lambda scan: (natural_order(str(scan.path)), scan.series_uid, scan.description))


def _named_like_a_scan(name: str, head: bytes) -> bool:
    """Archives name slices IM0001 or by UID, so a numbered file with no content counts too."""
    if name.startswith("._"):  # macOS resource forks take the name of their file
        return False
    return name.endswith(SCAN_ENDINGS) or (name[-1].isdigit() and not head[:128].strip(b"\0"))


def _cause(error: Exception) -> str:
    """Parser messages may quote tags, so only the system's own are passed on."""
    return error.strerror if isinstance(error, OSError) and error.strerror else "it is damaged or cut short"
