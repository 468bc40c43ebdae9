"""Find the body and the lungs in one slice, on a coarse grid."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image
from scipy import ndimage

from custom.data.scan import AIR_HU

GRID = 128
TISSUE_HU = -450
MIN_BODY_SHARE = 0.03
Box = tuple[float, float, float, float]
WHOLE_FRAME = (0.0, 0.0, 1.0, 1.0)


@dataclass
class Outline:
    """[GRID, GRID] maps of a slice.

    Attributes:
        density: HU; for a windowed picture, its range stretched from air to soft tissue.
        body: the trunk with all that it encloses; empty if there is none.
        lungs: what is aerated inside the body.
        grey: a picture's own values; None for HU.
        masked: the picture shows lungs cut out on black.
        fills_frame: the slice is already cropped, perhaps through the lungs, and must not be cropped again.
    """

    density: np.ndarray
    body: np.ndarray
    lungs: np.ndarray
    grey: np.ndarray | None
    masked: bool = False
    fills_frame: bool = False

    @property
    def lung_share(self) -> float:
        return float(self.lungs.sum() / max(GRID**2 / 2 if self.masked else self.body.sum(), 1))

    @property
    def holds_lung(self) -> bool:
        """Bowel gas is small and lies in front; lung is large, or reaches the back."""
        _, top, _, bottom = self.box()
        behind = self.lungs[round((top + bottom) / 2 * GRID) :].sum()
        return self.lung_share > 0.1 or behind > 0.015 * self.body.sum()

    @cached_property
    def is_whole(self) -> bool:
        """No lung lies outside `body`, as it does when a crop has cut the chest wall."""
        if not self.body.any():
            return False
        ((rows, columns),) = ndimage.find_objects(self.body.astype(np.uint8))
        body = self.body[rows, columns]
        middle = np.hypot(np.linspace(-1, 1, len(body))[:, None], np.linspace(-1, 1, body.shape[1])) < 0.7
        gaps = middle & ~body
        if not self.body[[0, -1]].any():  # the air beside a neck is a gap too, but has no wall in front of it
            gaps &= between_front_and_back(body)
        elif body.shape[1] < 0.85 * len(body):  # too narrow to hold both lungs
            return False
        return bool(gaps.sum() < 0.05 * middle.sum())

    def box(self) -> Box:
        """Left, top, right and bottom of the body, as shares of the slice."""
        if not self.body.any() or self.fills_frame:
            return WHOLE_FRAME
        rows, columns = np.flatnonzero(self.body.any(axis=1)), np.flatnonzero(self.body.any(axis=0))
        return columns[0] / GRID, rows[0] / GRID, (columns[-1] + 1) / GRID, (rows[-1] + 1) / GRID


def with_air_for_padding(pixels: np.ndarray) -> np.ndarray:
    """Padding tags are often wrong, so padding is known by sight: below air, or one value that fills the corners."""
    pixels = np.fmax(pixels, AIR_HU)
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    if corners[0] > AIR_HU and (corners == corners[0]).all():
        regions = ndimage.label(pixels == corners[0])[0]
        pixels[np.isin(regions, regions[[0, 0, -1, -1], [0, -1, 0, -1]])] = AIR_HU
    return pixels


def outline(pixels: np.ndarray, hounsfield: bool) -> Outline:
    """`pixels`: [H, W] in HU, or display grey in [0, 1]."""
    density = np.asarray(Image.fromarray(pixels).resize((GRID, GRID), Image.Resampling.BOX))
    grey = None if hounsfield else density
    if not hounsfield:
        lit = density > 0.02
        if lit.mean() < 0.45 and (density > 0.6).sum() < lit.sum() / 2:
            lungs = _large_parts(_opened(_filled(lit)), 0.05)
            return Outline(np.where(lit, -700.0, AIR_HU), lungs, lungs, grey, masked=True)
        air, tissue = np.percentile(density, (5, 95))
        density = (density - tissue) * (-AIR_HU / max(tissue - air, 0.01))
    tissue = density > TISSUE_HU
    # Filling comes before opening, which removes the table but would also break a thin chest wall.
    solid = _opened(_filled(tissue))
    body = _large_parts(solid, 0.3)
    if body.mean() < MIN_BODY_SHARE:
        body[:] = False
    return Outline(density, body, body & ~tissue, grey, fills_frame=bool(solid[0].any() and solid[-1].any()))


def between_front_and_back(body: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(body) & np.maximum.accumulate(body[::-1])[::-1]


def _filled(mask: np.ndarray) -> np.ndarray:
    outside = ndimage.label(np.pad(~mask, 1, constant_values=True))[0]
    return (outside != outside[0, 0])[1:-1, 1:-1]


def _opened(mask: np.ndarray) -> np.ndarray:
    return ndimage.maximum_filter(ndimage.minimum_filter(mask, 5), 5)


def _large_parts(mask: np.ndarray, share_of_largest: float) -> np.ndarray:
    parts = ndimage.label(mask)[0]
    sizes = np.bincount(parts.ravel())
    sizes[0] = 0
    return (sizes >= max(sizes.max() * share_of_largest, 1))[parts]
