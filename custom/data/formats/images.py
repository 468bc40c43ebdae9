"""Slices saved as pictures: PNG, JPEG, BMP or TIFF."""

import hashlib
import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from custom.data.grouping import grouped, natural_order
from custom.data.scan import MIN_VOLUME_SLICES, Failed, Scan, Volume, check_size, unreadable

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `check_size` is stricter

FORMATS = ("PNG", "JPEG", "BMP", "TIFF")
MAGIC = re.compile(rb"\x89PNG|\xff\xd8\xff|BM....\0\0\0\0|II\*\0|MM\0\*", re.DOTALL)
ENDINGS = {"PNG": b"IEND", "JPEG": b"\xff\xd9"}
LAST_NUMBER = re.compile(r"\d+(?=\D*$)")


class Picture(NamedTuple):
    file: str
    size: tuple[int, int]
    pages: int
    file_bytes: int


def read_picture_header(file: str, stream: BinaryIO) -> Picture:
    try:
        with Image.open(stream, formats=FORMATS) as image:
            size, kind = image.size, image.format or ""
            pages = getattr(image, "n_frames", 1) if kind == "TIFF" else 1
        check_size(pages, *size)
    except (Failed, Image.DecompressionBombError) as error:
        raise unreadable(file, str(error)) from None
    file_bytes = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, file_bytes - 16))
    if kind not in ENDINGS or ENDINGS[kind] not in stream.read():
        with Image.open(stream, formats=FORMATS) as image:
            image.load()  # raises for a half-copied file, whose slice might never be sampled
    return Picture(file, size, pages, file_bytes)


@dataclass(kw_only=True)
class ImageScan(Scan):
    """One file a slice, or one TIFF file with a page a slice."""

    def single_slices(self) -> list[Scan]:
        if len(self.files) == 1:
            return [self]
        return [replace(self, path=Path(file), files=[file], slice_count=1, doubts=[]) for file in self.files]

    def _open(self) -> Volume:
        offset, white = _value_scale(self._stored(self.slice_count // 2))

        def read(index: int) -> np.ndarray:
            stored = self._stored(index)
            if stored.dtype == np.uint8 and white is not None:
                return stored / np.float32(255)
            if stored.dtype == np.uint8:
                raise unreadable(self.files[index], "it is 8-bit among 16-bit slices")
            values = stored.astype(np.float32)
            return values - offset if white is None else values / (_value_scale(stored)[1] or white)

        return Volume(self.slice_count, read, hounsfield=white is None)

    def _stored(self, index: int) -> np.ndarray:
        file, page = (self.files[0], index) if len(self.files) == 1 else (self.files[index], 0)
        try:
            with Image.open(file, formats=FORMATS) as image:
                image.seek(page)
                ImageOps.exif_transpose(image, in_place=True)
                return np.asarray(image if image.mode.startswith(("I", "F")) else image.convert("L"))
        except Exception as error:
            raise unreadable(file, f"its pixels do not decode: {type(error).__name__}") from error


def _value_scale(stored: np.ndarray) -> tuple[float, float | None]:
    """(offset, None) for pictures that hold HU + offset; (0, the value of white) for windowed ones."""
    if stored.dtype == np.uint8:
        return 0, 255
    low, high = np.percentile(stored[::4, ::4], (25, 97))
    if low < -500:
        return 0, None
    if low > 28_000 and high < 36_000:
        return 32_768, None
    if 255 < high < 2_200:  # soft tissue is near 1,000 here, and far above in a 12-bit lung window
        return 1_024, None
    return 0, next((white for white in (1, 255, 4_095) if stored.max() <= white), 65_535)


def image_scans(pictures: list[Picture]) -> list[ImageScan]:
    """The stacks among the pictures of one folder, in natural order."""
    scans = [_stack([picture], Path(picture.file)) for picture in pictures if picture.pages > 1]
    slices = sorted((picture for picture in pictures if picture.pages == 1), key=_order)
    if not slices:
        return scans
    slices = _without_copies(slices)
    named_alike = grouped(slices, lambda picture: LAST_NUMBER.sub("", Path(picture.file).stem.casefold()))
    if len(named_alike) > 1 and min(map(len, named_alike)) >= MIN_VOLUME_SLICES:
        return scans + [_stack(stack, Path(stack[0].file)) for stack in named_alike]
    first = Path(slices[0].file)
    return [*scans, _stack(slices, first.parent if len(slices) > 1 else first)]


def single_image_scans(pictures: list[Picture]) -> list[ImageScan]:
    return [_stack([picture], Path(picture.file)) for picture in sorted(pictures, key=_order)]


def _order(picture: Picture) -> tuple:
    return natural_order(os.path.splitext(picture.file)[0].casefold()), picture.file


def _without_copies(pictures: list[Picture]) -> list[Picture]:
    copies = set()
    for same_size in grouped(pictures, lambda picture: picture.file_bytes):
        if len(same_size) > 1:
            for same in grouped(same_size, lambda picture: hashlib.sha1(Path(picture.file).read_bytes()).digest()):
                copies.update(sorted(same, key=lambda picture: len(picture.file))[1:])
    return [picture for picture in pictures if picture not in copies]


def _stack(pictures: list[Picture], path: Path) -> ImageScan:
    count = sum(picture.pages for picture in pictures)
    scan = ImageScan(path=path, files=[picture.file for picture in pictures], slice_count=count)
    if len({picture.size for picture in pictures}) > 1:
        scan.doubts.append("the images differ in size, so they may not be one scan")
    try:
        check_size(count, *pictures[0].size)
    except Failed as error:
        scan.rejection = error.with_traceback(None)
    return scan
