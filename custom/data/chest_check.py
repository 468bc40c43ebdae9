"""Decide from a few probed slices whether a scan is a chest CT, and whether it shows all of the lungs.

Only clear evidence skips a scan. A chest whose lungs hold little air is known by its trachea or sternum.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from custom.data.anatomy import GRID, Outline, between_front_and_back
from custom.data.scan import Skipped, Volume

WELL_AERATED = 0.15  # share of the body's section; healthy lungs reach 0.3 and more, bowel gas about 0.05
CUT_THROUGH_LUNG = 0.08
BONE_HU = 130
LUNG_BASES_MM = 100
STERNUM_MM = 70
TRACHEA_MM = 45
COARSEST_PIXEL_MM = 4


def check_values(slices: Sequence[np.ndarray], hounsfield: bool) -> None:
    """Raise `Skipped` unless these look like CT values: air and tissue, in regions larger than a pixel."""
    sample = np.nan_to_num(np.stack([_thinned(pixels) for pixels in slices]))
    has_air = not hounsfield or np.percentile(sample, 1) < -600
    if sample.min() == sample.max():
        raise Skipped("blank: every voxel has the same value")
    if not (hounsfield and has_air) and len(np.unique(sample)) <= (150 if hounsfield else 8):
        raise Skipped("a mask or label map, not an image in Hounsfield units")
    if np.abs(np.diff(sample, axis=2)).mean() > 0.8 * sample.std():
        raise Skipped("noise: neighbouring pixels are unrelated")
    if not has_air:
        raise Skipped("not in Hounsfield units: nothing in it is as dark as air")
    tissue = sample[sample > -450]
    if hounsfield and not (len(tissue) > 0.01 * sample.size and -250 < np.median(tissue) < 400):
        raise Skipped("not in Hounsfield units: nothing in it is as dense as soft tissue")


def chest_doubts(volume: Volume, outlines: Sequence[Outline], depths: np.ndarray) -> list[str]:
    """Raise `Skipped` for what is not a chest; otherwise give the reasons, if any, for a person to look."""
    like_a_body = np.median([_separation(outline.density) for outline in outlines]) > 0.78
    peak = max(outline.lung_share for outline in outlines)
    if volume.count == 1:  # single slices come in every window and crop, so none is dropped for its anatomy
        return [] if like_a_body and peak >= CUT_THROUGH_LUNG else ["no whole, aerated lung is seen in this slice"]
    if not like_a_body:
        raise Skipped("not a CT of a body: its values do not part into air and tissue")
    if volume.hounsfield and sum(map(_lung_leaves_the_frame, outlines)) > len(outlines) / 5:
        return ["the lungs are only partly covered: the field of view cuts through them"]

    placed = volume.depths is not None
    step = float(np.median(np.diff(depths))) if placed else 250 / len(outlines)  # a stack is about a chest long
    with_lung = np.array([outline.holds_lung for outline in outlines])
    if peak < WELL_AERATED and volume.hounsfield and sum(map(_is_skull, outlines)) >= 2:
        raise Skipped("not a chest: a head (it has a skull and no lungs)")
    only_at_an_end = with_lung.mean() < 0.3 and not with_lung[len(outlines) // 3 : -len(outlines) // 3].any()
    bases_at_most = with_lung.sum() * step < LUNG_BASES_MM and only_at_an_end and (placed or peak < WELL_AERATED)
    if bases_at_most and not _has_chest_landmarks(outlines, step, volume.hounsfield):
        raise Skipped(
            "not a chest: an abdomen (only the lung bases are in view)"
            if with_lung[0] and placed
            else "not a chest: no lungs, trachea or sternum were found, as in an abdomen, a head or a limb"
        )

    doubts = []
    if peak < WELL_AERATED:
        doubts.append("little aerated lung is seen: the lungs may be largely consolidated, or barely in view")
    if placed:
        for end, outline in (("top", outlines[0]), ("bottom", outlines[-1])):
            if outline.holds_lung and outline.lung_share > CUT_THROUGH_LUNG:
                doubts.append(f"the lungs are only partly covered: they are cut off at the {end}")
    if volume.spacing and max(volume.spacing) > COARSEST_PIXEL_MM:
        doubts.append(f"its axial pixels are {max(volume.spacing):.1f} mm wide, too coarse for lung detail")
    return doubts


def gap_doubts(depths: np.ndarray) -> list[str]:
    """A step is a gap when it is far longer than those on both sides; a change of thickness is not."""
    steps = np.diff(depths)
    gaps = []
    for index in np.flatnonzero(steps > 1.75 * steps.min(initial=np.inf)):
        sides = [side for side in (steps[max(index - 5, 0) : index], steps[index + 1 : index + 6]) if len(side)]
        if steps[index] > 1.75 * max(map(np.median, sides)):
            gaps.append(steps[index])
    return [f"slices are missing: {len(gaps)} gap(s), the largest of {max(gaps):.1f} mm"] if gaps else []


def _thinned(pixels: np.ndarray) -> np.ndarray:
    rows, columns = (np.linspace(0, length - 1, GRID // 2).astype(int) for length in pixels.shape)
    return pixels[np.ix_(rows, columns)]


def _separation(density: np.ndarray) -> float:
    """Otsu's measure: the share of the variance that the best threshold explains. A bell curve gives 0.64."""
    values = np.sort(np.minimum(density[::2, ::2], 200), axis=None).astype(float)
    below = np.arange(1, len(values))
    between = np.cumsum(values - values.mean())[:-1] ** 2 / (below * (len(values) - below))
    return float(between.max() / values.var()) if values.var() > 1e-6 else 1.0


def _lung_leaves_the_frame(outline: Outline) -> bool:
    """Lung is denser than the air around a body; so are blankets, but they are thin and lie outside it."""
    beside = ~outline.body & outline.body.any(axis=1, keepdims=True)
    parenchyma = ndimage.minimum_filter(beside & (outline.density > -950) & (outline.density < -500), 3)
    return bool(parenchyma.mean() > 0.08 or (parenchyma & between_front_and_back(outline.body)).mean() > 0.015)


def _is_skull(outline: Outline) -> bool:
    bone = outline.body & (outline.density > 2 * BONE_HU)
    return bool((ndimage.binary_fill_holes(bone) & ~bone).sum() > 0.4 * outline.body.sum())


def _has_chest_landmarks(outlines: Sequence[Outline], step: float, shows_bone: bool) -> bool:
    tracheas, sternums = zip(*map(_midline, outlines), strict=True)
    tube, longest = np.zeros((GRID, GRID)), 0.0
    for air in tracheas:  # bowel gas wanders, but a trachea stays in place from slice to slice
        tube = np.where(air, ndimage.maximum_filter(tube, 3) + 1, 0)
        longest = max(longest, tube.max())
    has_trachea = longest >= 3 and longest * step >= TRACHEA_MM
    return has_trachea or (shows_bone and sum(sternums) >= 3 and sum(sternums) * step >= STERNUM_MM)


def _midline(outline: Outline) -> tuple[np.ndarray, bool]:
    """The air where a trachea would be, and whether there is bone where a sternum would be."""
    if not outline.body.any():
        return outline.body, False
    ((rows, columns),) = ndimage.find_objects(outline.body.astype(np.uint8))
    if rows.stop - rows.start > columns.stop - columns.start:  # a head is deeper than wide, and has an airway too
        return np.zeros_like(outline.body), False
    down = (np.arange(GRID)[:, None] - rows.start) / (rows.stop - rows.start)
    central = np.abs((np.arange(GRID) - columns.start) / (columns.stop - columns.start) - 0.5) < 0.08
    front_bone = outline.body & (outline.density > BONE_HU) & central & (down < 0.22)
    return outline.lungs & central & (down > 0.25) & (down < 0.65), bool(front_bone.sum() >= 3)
