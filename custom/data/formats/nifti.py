"""NIfTI volumes in any axis order, compressed or not."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from isal import igzip
from nibabel.orientations import apply_orientation, axcodes2ornt, io_orientation, ornt_transform

from custom.data.scan import PHANTOM_MARK, Rejected, Scan, Skipped, Volume, check_size, unreadable

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)

GZIP_MAGIC = b"\x1f\x8b"
MAX_DEFLATE_RATIO = 1032
SLICES_ROWS_COLUMNS = axcodes2ornt("IPL")
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}


def nifti_class(head: bytes) -> Any:
    """nibabel's image class for a file that starts with these (uncompressed) bytes, if any."""
    if head[344:348] == b"n+1\0":
        return nibabel.Nifti1Image
    return nibabel.Nifti2Image if head[4:8] == b"n+2\0" else None


@dataclass(kw_only=True)
class NiftiScan(Scan):
    image_class: Any
    compressed: bool

    def _open(self) -> Volume:
        try:
            with (igzip.open if self.compressed else open)(self.path, "rb") as stream:
                file_map = self.image_class.make_file_map({"image": stream})
                image = self.image_class.from_file_map(file_map, mmap=not self.compressed)
                stored = image.dataobj.get_unscaled()
                stream.read(1)  # reaching the end makes gzip verify its checksum
        except Exception as error:
            raise unreadable(self.files[0], f"it is damaged or cut short: {type(error).__name__}") from error
        turn, steps = _geometry(image.header)
        voxels = apply_orientation(stored.reshape(_three_axes(stored.shape), order="F"), turn)
        slope, intercept = float(image.dataobj.slope), float(image.dataobj.inter)

        def read(index: int) -> np.ndarray:
            pixels = np.multiply(voxels[index], slope, dtype=np.float32, order="C")
            pixels += intercept
            return pixels

        return Volume(len(voxels), read, depths=np.arange(len(voxels)) * steps[0], spacing=(steps[1], steps[2]))


def nifti_scan(file: str, image_class: Any, head: bytes, compressed: bool) -> Scan:
    scan = NiftiScan(path=Path(file), files=[file], image_class=image_class, compressed=compressed)
    header = image_class.header_class(head[: image_class.header_class.sizeof_hdr])
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    scan.phantom = header["descrip"].item() == PHANTOM_MARK.encode()
    try:
        if any(length > 1 for length in shape[3:]):
            raise Skipped(f"a {len(shape)}D image, not one CT volume")
        if dtype.kind not in "iuf":
            raise Skipped("not in Hounsfield units: the voxels are colours or complex numbers")
        slices, rows, columns = np.array(_three_axes(shape))[_geometry(header)[0][:, 0].argsort()].tolist()
        check_size(slices, rows, columns)
        if slices * rows * columns * dtype.itemsize > os.path.getsize(file) * (MAX_DEFLATE_RATIO if compressed else 1):
            raise unreadable(file, "it is cut short")
        scan.slice_count = slices
    except Rejected as rejection:
        scan.rejection = rejection.with_traceback(None)
    if not (header["sform_code"] or header["qform_code"]):
        scan.doubts.append("the orientation is missing")
    return scan


def _three_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape, 1, 1)[:3]


def _geometry(header: Any) -> tuple[np.ndarray, list[float]]:
    """How to turn the stored axes into slices, rows and columns, and the mm per step along each of those."""
    affine = header.get_best_affine()
    turn = ornt_transform(io_orientation(affine), SLICES_ROWS_COLUMNS)
    steps = nibabel.affines.voxel_sizes(affine) * MM_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    return turn, steps[turn[:, 0].argsort()].tolist()
