"""The one preprocessing that training and inference share."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from custom.data import anatomy, sampling
from custom.data.scan import Scan


@dataclass
class Prepared:
    """
    Attributes:
        pixels: uint8 [S, size, size].
        indices: which slices of the scan these are, from 0 at the head.
        doubts: reasons why a person should look at the result.
    """

    pixels: np.ndarray
    indices: list[int]
    doubts: list[str] = field(default_factory=list)


@dataclass
class ScanPreprocessing:
    """Lung window, crop to the body, slices spread over the lungs, resize. The readers see to orientation.

    Args:
        size: side of the square that each slice's body is stretched to.
        slices: the most slices kept from a scan; None keeps all that may hold lung.
        window: the HU that become black and white. Pictures that are already windowed stay as they are.
    """

    size: int
    slices: int | None
    window: Sequence[float]

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def __call__(self, scan: Scan) -> Prepared:
        volume = scan.open()

        @lru_cache(maxsize=2 * sampling.PROBES)
        def look_at(index: int) -> tuple[np.ndarray, anatomy.Outline]:
            pixels = volume.read(index)
            pixels = anatomy.with_air_for_padding(pixels) if volume.hounsfield else pixels
            return pixels, anatomy.outline(pixels, volume.hounsfield)

        depths = np.arange(volume.count, dtype=float) if volume.depths is None else volume.depths
        probes = sampling.spread(depths, 0, volume.count - 1, sampling.PROBES)
        holds_lung = [look_at(index)[1].holds_lung for index in probes]
        first, last = sampling.lung_range(depths, probes, holds_lung, in_mm=volume.depths is not None)
        indices = sampling.spread(depths, first, last, self.slices)
        pixels = np.stack([self._render(*look_at(index), volume.hounsfield) for index in indices])
        return Prepared(pixels, indices, list(scan.doubts))

    def _render(self, pixels: np.ndarray, outline: anatomy.Outline, hounsfield: bool) -> np.ndarray:
        black, white = self.window if hounsfield else (0, 1)
        grey = (np.clip(pixels, black, white) - black) * np.float32(255 / (white - black)) + 0.5
        image = Image.fromarray(grey.astype(np.uint8))
        left, top, right, bottom = outline.box()
        box = left * image.width, top * image.height, right * image.width, bottom * image.height
        return np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR, box))
