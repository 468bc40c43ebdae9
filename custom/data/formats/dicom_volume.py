"""Decode the slices of a DICOM stack into HU, in the common orientation."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pydicom
from pydicom import Dataset, uid

from custom.data.formats.dicom_codecs import stored_values
from custom.data.formats.dicom_header import Frame, Series, frame_value
from custom.data.scan import Scan, Volume, unreadable

USUAL_OFFSET = 1024
USUAL_ORIENTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


class FrameDecoder:
    """Keeps the last file open, so that a multi-frame file is read once."""

    def __init__(self) -> None:
        self._load = lru_cache(maxsize=1)(_load)

    def __call__(self, file: str, number: int) -> np.ndarray:
        try:
            dataset = self._load(file)
            stored = stored_values(dataset, number)
            slope = frame_value(dataset, number, "PixelValueTransformationSequence", "RescaleSlope")
            intercept = frame_value(dataset, number, "PixelValueTransformationSequence", "RescaleIntercept")
            if intercept is None:  # a CT slice always holds air, so one without negative values is offset
                intercept = -USUAL_OFFSET if stored.min() >= 0 else 0
            pixels = np.multiply(stored, float(slope or 1), dtype=np.float32)
            pixels += float(intercept)
        except Exception as error:  # decoders raise anything, and their messages may quote tags
            raise unreadable(file, f"its pixels do not decode: {type(error).__name__}") from error
        return pixels


def _load(file: str) -> Dataset:
    dataset = pydicom.dcmread(file, force=True)
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit = dataset.get_item("PixelData").is_implicit_VR  # type: ignore[attr-defined]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    return dataset


def height_of(frame: Frame) -> float:
    """Height of the slice's centre in mm, which stays right under gantry tilt and in-plane flips."""
    assert frame.position is not None
    series = frame.series
    orientation, (row_step, column_step) = series.orientation or USUAL_ORIENTATION, series.spacing or (0, 0)
    across, down = (series.shape[1] - 1) * column_step / 2, (series.shape[0] - 1) * row_step / 2
    return frame.position[2] + orientation[2] * across + orientation[5] * down


@dataclass(kw_only=True)
class DicomScan(Scan):
    """`files`, `numbers` (the frame within each file) and `depths` run from head to feet."""

    series: Series
    numbers: list[int]
    depths: np.ndarray | None

    def _open(self) -> Volume:
        decode = FrameDecoder()
        across, down = np.reshape(self.series.orientation or USUAL_ORIENTATION, (2, 3))
        spacing = self.series.spacing
        transposed = abs(across[1]) > abs(across[0])
        if transposed:
            across, down, spacing = down, across, spacing and spacing[::-1]

        def read(index: int) -> np.ndarray:
            pixels = decode(self.files[index], self.numbers[index])
            pixels = pixels.T if transposed else pixels
            return pixels[:: 1 if down[1] > 0 else -1, :: 1 if across[0] > 0 else -1]

        known = spacing is not None and min(spacing) > 0
        return Volume(
            len(self.files), read, depths=self.depths, spacing=(spacing[0], spacing[1]) if spacing and known else None
        )
