import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from custom.data.duplicates import duplicate_pairs, signatures
from custom.data.phantoms import CLASSES, chest_phantom


def textures(count, seed=0):
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(count, 64, 64)), (0, 1.5, 1.5))
    return (128 + 40 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


def republished(pixels):
    """Another window, another size, and JPEG."""
    buffer, bent = io.BytesIO(), (30 + 225 * (pixels / 255) ** 1.4).astype(np.uint8)
    Image.fromarray(bent).resize((90, 90)).save(buffer, "JPEG", quality=60)
    return np.asarray(Image.open(buffer).resize((64, 64)))


@pytest.mark.parametrize("count", [10, 3000])
def test_exactly_the_planted_copies_are_found(count):
    pictures = textures(count)
    cases = [signatures(one[None]) for one in (*pictures, *map(republished, pictures[:10]))]
    assert duplicate_pairs(cases, range(len(cases))) == [(row, count + row) for row in range(10)]


def test_a_shared_blank_or_stray_slice_and_a_patients_own_copy_link_nobody():
    scans = textures(60).reshape(5, 12, 64, 64)
    scans[:, :4], scans[1, 5], scans[3], scans[4, 4:8] = 0, scans[0, 5], scans[2], scans[0, 8:]
    assert duplicate_pairs([signatures(scan) for scan in scans], [0, 1, 2, 2, 3]) == [(0, 4)]


@pytest.mark.parametrize("count", [2, 3, 5, 9, 14])
def test_phantoms_share_their_anatomy_and_are_still_no_duplicates(count):
    generator = np.random.default_rng(count)
    volumes = [chest_phantom(CLASSES[number % 3], generator, slices=8).voxels for number in range(count)]
    cases = [signatures(np.interp(voxels, (-1350, 150), (0, 255)).astype(np.uint8)) for voxels in volumes]
    assert duplicate_pairs(cases, range(count)) == []
