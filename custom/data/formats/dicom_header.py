"""What a DICOM file says about itself, without decoding its pixels."""

import logging
import os
import warnings
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.tag import Tag

from custom.data.scan import PHANTOM_MARK, Failed, check_size, unreadable
from custom.files import digest

# pydicom quotes invalid values, patient tags included, in its warnings and log records.
warnings.filterwarnings("ignore", module=r"pydicom\.")
logging.getLogger("pydicom").setLevel(logging.CRITICAL)

SERIES_TAGS = [
    Tag(keyword)
    for keyword in (
        *("SOPClassUID", "Modality", "ImageType", "Manufacturer", "PatientID", "PatientName", "StudyInstanceUID"),
        *("SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "ImageOrientationPatient", "PixelSpacing"),
        *("Rows", "Columns", "BitsAllocated", "SamplesPerPixel", "NumberOfFrames", "PixelRepresentation"),
        *("RescaleIntercept", "RescaleType", "ManufacturerModelName", "ConvolutionKernel"),
    )
]
SLICE_TAGS = [Tag(keyword) for keyword in ("ImagePositionPatient", "InstanceNumber", "AcquisitionNumber")]
PER_FRAME, SHARED = Tag("PerFrameFunctionalGroupsSequence"), Tag("SharedFunctionalGroupsSequence")
WANTED_TAGS = [*SERIES_TAGS, *SLICE_TAGS, PER_FRAME, SHARED]
END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0"
MIN_AXIAL_COSINE = 0.8  # gantries tilt by up to 30 degrees


class Series(NamedTuple):
    """What the slices of one stack have in common."""

    patient_key: str
    study_uid: str
    series_uid: str
    number: str
    description: str
    shape: tuple[int, int]
    orientation: tuple[float, ...] | None
    spacing: tuple[float, ...] | None
    slice_bytes: int
    scanner: str
    phantom: bool
    offset_unknown: bool
    unsuitable: str


class Frame(NamedTuple):
    series: Series
    file: str
    number: int
    position: tuple[float, ...] | None
    instance: int | None
    acquisition: int | None
    complete: bool


class HeaderReader:
    """Reads headers, converting the tags that repeat across a series only once."""

    def __init__(self) -> None:
        self._known: dict[tuple[object, ...], Series] = {}

    def __call__(self, file: str, stream: BinaryIO) -> list[Frame]:
        """The frames in a file; none for a DICOMDIR, which only points at other files."""
        header = pydicom.dcmread(stream, stop_before_pixels=True, specific_tags=WANTED_TAGS, force=True)
        if header.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
            return []
        raw = tuple(_raw_value(header, tag) for tag in SERIES_TAGS)
        series = self._known.get(raw)
        if series is None or PER_FRAME in header:
            series = self._known[raw] = _series(header, 0)
        count = int(header.get("NumberOfFrames") or 1)
        instance, acquisition = _whole(header.get("InstanceNumber")), _whole(header.get("AcquisitionNumber"))
        if series.unsuitable:
            return [Frame(series, file, 0, None, instance, acquisition, True)]
        if not all(series.shape):
            raise unreadable(file, "it ends inside its header")
        try:
            check_size(count, *series.shape)
        except Failed as error:
            raise unreadable(file, str(error)) from None
        complete = _holds_its_pixels(header, stream, count * series.slice_bytes)
        if PER_FRAME not in header:
            position = _numbers(header.get("ImagePositionPatient"), 3) if count == 1 else None
            return [Frame(series, file, number, position, instance, acquisition, complete) for number in range(count)]
        return [
            Frame(
                _series(header, number),
                file,
                number,
                _numbers(frame_value(header, number, "PlanePositionSequence", "ImagePositionPatient"), 3),
                instance,
                _whole(frame_value(header, number, "FrameContentSequence", "TemporalPositionIndex")) or acquisition,
                complete,
            )
            for number in range(count)
        ]


def frame_value(dataset: Dataset, frame: int, group: str, keyword: str) -> Any:
    """A tag from the frame's functional groups, the shared groups or the top level, in that order."""
    for tag, item in ((PER_FRAME, frame), (SHARED, 0)):
        if tag in dataset and item < len(dataset[tag].value):
            macro = dataset[tag][item].get(group)
            if macro and keyword in macro[0]:
                return macro[0].get(keyword)
    return dataset.get(keyword)


def _series(header: Dataset, frame: int) -> Series:
    orientation = _numbers(frame_value(header, frame, "PlaneOrientationSequence", "ImageOrientationPatient"), 6)
    intercept = frame_value(header, frame, "PixelValueTransformationSequence", "RescaleIntercept")
    rows, columns = int(header.get("Rows") or 0), int(header.get("Columns") or 0)
    patient = str(header.get("PatientID") or header.get("PatientName") or "")
    return Series(
        patient_key=digest(patient) if patient else "",
        study_uid=str(header.get("StudyInstanceUID") or ""),
        series_uid=str(header.get("SeriesInstanceUID") or ""),
        number=str(header.get("SeriesNumber") or ""),
        description=str(header.get("SeriesDescription") or ""),
        shape=(rows, columns),
        orientation=orientation,
        spacing=_numbers(frame_value(header, frame, "PixelMeasuresSequence", "PixelSpacing"), 2),
        slice_bytes=rows * columns * int(header.get("BitsAllocated") or 0) // 8,
        scanner=" ".join(
            str(header.get(name)) for name in ("Manufacturer", "ManufacturerModelName", "ConvolutionKernel")
        ),
        phantom=header.get("Manufacturer") == PHANTOM_MARK,
        offset_unknown=intercept is None and header.get("PixelRepresentation") == 0,
        unsuitable=_why_unsuitable(header, frame, orientation),
    )


def _why_unsuitable(header: Dataset, frame: int, orientation: tuple[float, ...] | None) -> str:
    kind = uid.UID(str(header.get("SOPClassUID") or ""))
    modality, image_type = str(header.get("Modality") or "").upper(), str(header.get("ImageType") or "").upper()
    units = str(frame_value(header, frame, "PixelValueTransformationSequence", "RescaleType") or "HU").upper()
    if modality == "SR" or " SR " in kind.name:
        return "a structured report, not an image"
    if modality not in ("CT", ""):
        names = {"CR": "an X-ray", "DX": "an X-ray", "MR": "an MR image", "PT": "a PET image", "SEG": "a mask"}
        return f"not CT: {names.get(modality, f'modality {modality[:16]}')}"
    if kind.keyword and "Image" not in kind.keyword:
        return f"not an image: {kind.name}"
    if "LOCALIZER" in image_type or "SCOUT" in image_type:
        return "a scout (localizer) image"
    if "DOSE" in image_type:
        return "a dose screen"
    captured = "SecondaryCapture" in kind.keyword and orientation is None
    if captured or (header.get("SamplesPerPixel") or 1) > 1 or (header.get("BitsAllocated") or 16) <= 8:
        return "a screen capture, such as a dose screen"
    if "PERFUSION" in image_type:
        return "a perfusion map, not an anatomical chest CT"
    if "MIP" in image_type or "MINIP" in image_type:
        return "an intensity projection, not plain slices"
    if not units.startswith(("HU", "US", "HOUNS")):
        return "not in Hounsfield units"
    if orientation is not None:
        normal = np.abs(np.cross(orientation[:3], orientation[3:]))
        if normal[2] < MIN_AXIAL_COSINE:
            return f"not axial: {('a sagittal', 'a coronal', 'an oblique')[int(normal.argmax())]} reformat"
    return ""


def _holds_its_pixels(header: Dataset, stream: BinaryIO, pixel_bytes: int) -> bool:
    """Spot a half-copied file even when its slice would never be sampled."""
    syntax = header.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return True  # inflating the header already read all of it
    start, size = stream.tell(), stream.seek(0, os.SEEK_END)
    if syntax in uid.UncompressedTransferSyntaxes:
        return size - start >= pixel_bytes + (8 if syntax == uid.ImplicitVRLittleEndian else 12)
    stream.seek(max(start, size - 8))
    if stream.read().startswith(END_OF_FRAGMENTS):
        return True
    stream.seek(start)  # padding or signatures may follow the pixels
    return END_OF_FRAGMENTS + bytes(4) in stream.read()


def _raw_value(header: Dataset, tag: int) -> bytes | str | None:
    element = header.get_item(tag)
    if element is None:
        return None
    return element.value if isinstance(element.value, bytes) else str(element.value)


def _numbers(value: Any, count: int) -> tuple[float, ...] | None:
    try:
        numbers = tuple(map(float, value))
    except TypeError, ValueError:
        return None
    return numbers if len(numbers) == count and np.isfinite(sum(numbers)) else None


def _whole(value: Any) -> int | None:
    try:
        return int(value)
    except TypeError, ValueError:
        return None
