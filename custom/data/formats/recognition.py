"""Tell what files are by their content, and read their headers."""

import os
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from custom.data.formats import images, nifti
from custom.data.formats.dicom_header import Frame, HeaderReader
from custom.data.scan import Failed, Scan, Skipped, rejected_file, unreadable

SCAN_ENDINGS = (".dcm", ".dicom", ".ima", ".nii", ".nii.gz", ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
UNSUPPORTED_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".7z", ".rar", ".mha", ".mhd", ".nrrd", ".hdr", ".dcm.gz")
FIRST_DICOM_GROUPS = (b"\x02\x00", b"\x08\x00")


class Damaged(NamedTuple):
    """A file that may have been one slice of a stack."""

    file: str
    reason: str


Found = Frame | images.Picture | Scan | Damaged


def recognise(files: Iterable[str]) -> list[Found]:
    read_dicom, found = HeaderReader(), list[Found]()
    for file in files:
        try:
            found += _recognise_file(file, read_dicom)
        except Exception as error:  # parsers raise anything, and one file must not stop the rest
            reason = str(error if isinstance(error, Failed) else unreadable(file, cause_of(error)))
            is_volume = file.lower().endswith((".nii", ".gz"))
            found.append(rejected_file(file, Failed(reason)) if is_volume else Damaged(file, reason))
    return found


def _recognise_file(file: str, read_dicom: HeaderReader) -> Iterable[Found]:
    name = os.path.basename(file).lower()
    with open(file, "rb") as stream:
        head = stream.read(4096)
        stream.seek(0)
        compressed = head.startswith(nifti.GZIP_MAGIC)
        if compressed:
            head = zlib.decompressobj(wbits=31).decompress(head, 4096)
        if image_class := nifti.nifti_class(head):
            return [nifti.nifti_scan(file, image_class, head, compressed)]
        if not compressed and (head[128:132] == b"DICM" or (head[:2] in FIRST_DICOM_GROUPS and head[3] == 0)):
            return read_dicom(file, stream)
        if not compressed and images.MAGIC.match(head):
            return [images.read_picture_header(file, stream)]
    if name.startswith("._"):  # macOS resource forks take the name of their file
        return []
    if name.endswith(UNSUPPORTED_ENDINGS):
        reason = "an archive or an unsupported format: unpack it, or convert it to DICOM or NIfTI"
        return [rejected_file(file, Skipped(reason))]
    # Archives name slices IM0001 or by UID, so a numbered file with no content counts too.
    if name.endswith(SCAN_ENDINGS) or (name[-1].isdigit() and not head[:128].strip(b"\0")):
        raise unreadable(file, "it is damaged or cut short" if head else "it is empty")
    return []


def cause_of(error: Exception) -> str:
    """Parser messages may quote tags, so only the system's own are passed on."""
    return error.strerror if isinstance(error, OSError) and error.strerror else "it is damaged or cut short"
