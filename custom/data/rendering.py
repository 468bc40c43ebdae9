"""Draw a slice so that little but its lungs tells it from another: one grey scale, one crop, a blank surround."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from custom.data.anatomy import WHOLE_FRAME, Box, Outline
from custom.data.scan import AIR_HU

MUSCLE_HU = 20
DARKEST_LUNG_OVER_AIR = 0.1  # as a share of the step from air to muscle
WALL_AROUND_LUNGS = 0.15  # on each side, as a share of the lungs' extent


def render(pixels: np.ndarray, outline: Outline, box: Box, window: Sequence[float], size: int) -> np.ndarray:
    """`pixels` [H, W], in HU or display grey, to uint8 [size, size]: `window` in HU, and white outside the body."""
    body = outline.body if outline.masked or outline.is_whole else np.ones_like(outline.body)
    inside = ndimage.minimum_filter(body, 3 if outline.masked else 5)  # without the blur at the edge
    air, muscle = (AIR_HU, MUSCLE_HU) if outline.grey is None else _air_and_muscle(outline.grey, outline, body, inside)
    black, white = (np.float32(air + (muscle - air) * (hu - AIR_HU) / (MUSCLE_HU - AIR_HU)) for hu in window)
    darkness = (white - np.clip(pixels, black, white)) / (white - black)
    return (255.5 - 255 * cropped(darkness, box, size) * cropped(inside, box, size)).astype(np.uint8)


def render_plainly(pixels: np.ndarray, outline: Outline, window: Sequence[float], size: int) -> np.ndarray:
    """The whole body, with a picture's grey values as they are."""
    black, white = window if outline.grey is None else (0, 1)
    grey = (np.clip(pixels, black, white) - black) / np.float32(white - black)
    return (255 * cropped(grey, outline.box(), size) + 0.5).astype(np.uint8)


def crop_box(outline: Outline, probed: Sequence[Outline]) -> Box:
    """The body's box. For cut-out lungs it is estimated from the widest among the scan's `probed` slices."""
    if not outline.masked:
        return outline.box() if outline.is_whole else WHOLE_FRAME
    boxes = np.array([one.box() for one in (outline, *probed) if one.masked and one.body.any()] or [WHOLE_FRAME])
    start, stop = boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)
    wall = WALL_AROUND_LUNGS * (stop - start)
    left, top, right, bottom = np.r_[start - wall, stop + wall].clip(0, 1)
    return left, top, right, bottom


def _air_and_muscle(grey: np.ndarray, outline: Outline, body: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """A picture's grey values for air and for muscle, which a window moves and a lesion does not."""
    tissue = grey[inside & outline.body & ~outline.lungs]
    muscle = float(np.percentile(tissue, 75)) if len(tissue) else 1.0
    around = grey[ndimage.maximum_filter(body, 13) & ~ndimage.maximum_filter(body, 5)]
    air, black = (float(np.median(around)), (around == 0).mean() > 0.75) if len(around) > 50 else (0.0, True)
    darkest = float(np.percentile(grey[inside], 1)) if inside.any() and outline.holds_lung else 0.0
    # Pure black around the body may be padding or a mask, and what is brighter than lung is not air.
    if black or (darkest and air > darkest + DARKEST_LUNG_OVER_AIR):
        air = max(darkest - DARKEST_LUNG_OVER_AIR * muscle, 0)
    return air, max(muscle, air + 0.1)


def cropped(values: np.ndarray, box: Box, size: int) -> np.ndarray:
    image, (left, top, right, bottom) = Image.fromarray(values.astype(np.float32, copy=False)), box
    corners = left * image.width, top * image.height, right * image.width, bottom * image.height
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, corners))
