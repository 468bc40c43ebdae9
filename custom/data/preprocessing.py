"""The one preprocessing that training and inference share."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from custom.data import anatomy, chest_check, rendering, sampling
from custom.data.marks import marks_of
from custom.data.scan import MIN_VOLUME_SLICES, Rejected, Scan, Skipped, Volume, unreadable

LUNG_WINDOW = (-1050, -150)


@dataclass
class Prepared:
    """
    Attributes:
        pixels: uint8 [S, size, size].
        indices: which slices of the scan these are, from 0 at the head.
        doubts: reasons why a person should look at the result.
        gap_slices, gap_mm: the longest run of slices within the lungs that was left out.
        marks: digests of the slices that were read, by which a model knows what it has learned from.
        shape, masked: the stored slices' rows and columns, and the share of them that show cut-out lungs.
        levels: statistics of the stored values that a window moves and a lesion does not.
    """

    pixels: np.ndarray
    indices: list[int]
    doubts: list[str]
    gap_slices: int
    gap_mm: float | None
    marks: list[int]
    shape: Sequence[int]
    masked: float
    levels: list[float]


@dataclass
class ScanPreprocessing:
    """Slices spread over the lungs, each cropped to the body and drawn on one grey scale.

    Args:
        size: side of the square that each slice's body is stretched to.
        slices: the most slices kept from a scan; None keeps them all.
        window: the HU that become black and white. A picture's HU are estimated from its air and muscle.
        lungs_only: False keeps the body and a picture's own grey values, and with them their shortcuts.
    """

    size: int
    slices: int | None
    window: Sequence[float] = LUNG_WINDOW
    lungs_only: bool = True

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def __call__(self, scan: Scan, expect: str | None = None) -> Prepared:
        """`expect`: chest "volumes", chest "slices", "any CT", or None for anything. Raises only `Rejected`."""
        if expect == "volumes" and scan.rejection is None and scan.slice_count < MIN_VOLUME_SLICES:
            raise Skipped(f"not a volume: fewer than {MIN_VOLUME_SLICES} slices")
        try:
            return self._prepare(scan, expect)
        except Rejected:
            raise
        except Exception as error:  # one odd scan must not stop the rest
            raise unreadable(scan.files[0], f"it could not be processed: {type(error).__name__}") from error

    def _prepare(self, scan: Scan, expect: str | None) -> Prepared:
        volume, doubts = scan.open(), list(scan.doubts)
        depths = np.arange(volume.count, dtype=float) if volume.depths is None else volume.depths
        probes = sampling.spread(depths, 0, volume.count - 1, sampling.PROBES)
        read = [volume.read(index) for index in probes]
        if expect:
            chest_check.check_values(read, volume.hounsfield)
        probed = {index: _outlined(pixels, volume) for index, pixels in zip(probes, read, strict=True)}
        outlines = [outline for _, outline in probed.values()]
        if expect in ("volumes", "slices"):
            doubts += chest_check.chest_doubts(volume, outlines, depths[probes])
            doubts += chest_check.gap_doubts(depths)

        placed, holds_lung = volume.depths is not None, [outline.holds_lung for outline in outlines]
        first, last = sampling.lung_range(depths, probes, holds_lung, in_mm=placed)
        indices = sampling.spread(depths, first, last, self.slices) if self.slices else list(range(volume.count))
        rendered, marks = [], marks_of(outlines)
        for index in indices:
            pixels, outline = probed.get(index) or _outlined(volume.read(index), volume)
            rendered.append(self._render(pixels, outline, outlines))
            marks += [] if index in probed else marks_of([outline])
        gap_slices, gap_mm = sampling.largest_gap(depths, indices, first, last)
        gaps, masked = (gap_slices, round(gap_mm, 1) if placed else None), np.mean([one.masked for one in outlines])
        levels = _levels(read, volume.hounsfield)
        return Prepared(np.stack(rendered), indices, doubts, *gaps, marks, read[0].shape, float(masked), levels)

    def _render(self, pixels: np.ndarray, outline: anatomy.Outline, probed: list[anatomy.Outline]) -> np.ndarray:
        if not self.lungs_only:
            return rendering.render_plainly(pixels, outline, self.window, self.size)
        return rendering.render(pixels, outline, rendering.crop_box(outline, probed), self.window, self.size)


def _levels(slices: Sequence[np.ndarray], hounsfield: bool) -> list[float]:
    """In 8-bit grey: anything finer would show how much of the slice a lesion takes."""
    values = np.nan_to_num(np.concatenate([pixels[:: len(pixels) // 32 + 1, ::4].ravel() for pixels in slices]))
    grey = np.interp(values, (-1350, 150) if hounsfield else (0, 1), (0, 255)).round()
    return np.r_[np.percentile(grey, (0.5, 3, 90, 100)), (grey == 0).mean(), (grey == 255).mean()].tolist()


def _outlined(pixels: np.ndarray, volume: Volume) -> tuple[np.ndarray, anatomy.Outline]:
    pixels = anatomy.with_air_for_padding(pixels) if volume.hounsfield else pixels
    return pixels, anatomy.outline(pixels, volume.hounsfield)
