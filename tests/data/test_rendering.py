"""One phantom, stored in many ways, must be drawn alike."""

import numpy as np
import pytest
from scipy import ndimage

from custom.data import anatomy, rendering
from custom.data.phantoms import chest_phantom
from custom.data.preprocessing import LUNG_WINDOW

PHANTOM = chest_phantom("covid", np.random.default_rng(0), slices=9, size=256)
HU, LUNGS = PHANTOM.voxels[3].astype(np.float32), PHANTOM.lungs[3]


def picture(window=(-1350, 150), hu=HU):
    return (np.interp(hu, window, (0, 255)).round() / 255).astype(np.float32)


def drawn(pixels, hounsfield=False):
    outline = anatomy.outline(pixels, hounsfield)
    return rendering.render(pixels, outline, rendering.crop_box(outline, []), LUNG_WINDOW, 128).astype(float)


def test_hu_get_the_window_and_all_but_the_lungs_is_white():
    flat = np.where(LUNGS, -600, HU).astype(np.float32)
    flat[-6:-3] = 200  # a table
    found = drawn(flat, hounsfield=True)
    lungs = ndimage.binary_erosion(found < 200, iterations=2)
    assert np.median(found[lungs]) == pytest.approx(255 * 450 / 900, abs=1)
    assert (found[:4] == 255).all() and (found[-4:] == 255).all() and (found[:, [0, -1]] == 255).all()


@pytest.mark.parametrize("window", [(-1350, 150), (-1200, 0), (-1000, 400), (-1600, 600)])
def test_a_picture_in_any_lung_window_is_drawn_like_its_hu(window):
    assert np.abs(drawn(picture(window)) - drawn(HU, hounsfield=True)).mean() < 2


def test_black_padding_around_the_body_is_not_taken_for_air():
    padded = picture() * ndimage.binary_dilation(ndimage.binary_fill_holes(HU > -450))
    assert np.abs(drawn(padded) - drawn(picture())).mean() < 6  # 17 if it were


def test_a_uniformly_dense_lung_stays_dense():
    hazy, clear = (drawn(picture(hu=np.where(LUNGS, hu, HU))) for hu in (-600, -850))
    assert np.median(hazy[clear < 100] - clear[clear < 100]) == pytest.approx(255 * 250 / 900, abs=5)


def test_cut_out_lungs_are_drawn_like_lungs_in_a_body():
    whole, cut_out = drawn(picture()), drawn(picture() * LUNGS)
    assert (cut_out < 200).mean() == pytest.approx((whole < 200).mean(), rel=0.3)
    assert np.median(cut_out[cut_out < 200]) == pytest.approx(np.median(whole[whole < 200]), abs=15)
    assert cut_out[0, 0] == 255


@pytest.mark.parametrize("margins", [(0, 0, 0, 0), (0, 0, 0, 30), (40, 40, -8, -8), (0, 0, 30, -8)])
def test_no_lung_is_erased_where_a_crop_has_cut_the_chest_wall(margins):
    ((rows, columns),) = ndimage.find_objects(LUNGS.astype(int))
    top, bottom, left, right = margins
    crop = np.s_[rows.start - top : rows.stop + bottom, columns.start - left : columns.stop + right]
    found = drawn(np.ascontiguousarray(picture()[crop]))
    halves = [(half < 200).mean() for half in np.hsplit(found, 2)]
    assert min(halves) > 0.2 and min(halves) > 0.6 * max(halves)
