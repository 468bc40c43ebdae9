import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from custom.data.discovery import find_scans
from custom.data.phantom_sets import nifti_image
from custom.data.phantoms import chest_phantom
from tests.encodings import save_nifti
from tests.support import REAL_CT, needs_real_ct, outcomes

HOSPITAL = REAL_CT / "hospital"
CHESTS = ["COVID-CT-MD-P002", "LIDC-IDRI-0001", "Lung_Dx-A0002"]


def outcome(voxels, spacing, folder):
    save_nifti(nifti_image(voxels.astype(np.int16), spacing), folder)
    return outcomes(folder)[0]


def outcome_as_pictures(voxels, folder):
    for index, pixels in enumerate(np.interp(voxels, (-1350, 150), (0, 255)).astype(np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return outcomes(folder)[0]


def real(name):
    volume = find_scans(HOSPITAL / name)[0].open()
    voxels = np.stack([volume.read(index)[::2, ::2] for index in range(volume.count)]).clip(-1024)
    return voxels, (float(np.median(np.diff(volume.depths))), *(2 * step for step in volume.spacing))


def air_inside(voxels):
    return np.stack([ndimage.binary_fill_holes(pixels > -400) for pixels in voxels]) & (voxels <= -400)


@pytest.fixture(scope="module")
def phantom():
    return chest_phantom("normal", np.random.default_rng(0), slices=40, size=128)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("blur", [0, 1, 3, 8])
def test_noise_is_skipped(seed, blur, tmp_path):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).uniform(size=(30, 128, 128)), blur)
    voxels = (noise - noise.mean()) / noise.std() * 400 - 400
    assert outcome(voxels, (8, 3, 3), tmp_path / "volume")[0] == outcome_as_pictures(voxels, tmp_path)[0] == "skipped"


@pytest.mark.parametrize(("kept", "end"), [(slice(14, None), "top"), (slice(24), "bottom")])
def test_partly_covered_lungs_mean_review_only_where_positions_are_known(phantom, kept, end, tmp_path):
    assert outcome(phantom.voxels[kept], phantom.spacing, tmp_path / "volume") == (
        "review",
        f"the lungs are only partly covered: they are cut off at the {end}",
    )
    assert outcome_as_pictures(phantom.voxels[kept], tmp_path) == ("ok", "")


def test_a_trunk_with_neither_lungs_nor_chest_landmarks_is_skipped_but_a_consolidated_chest_is_not(phantom, tmp_path):
    status, reason = outcome(np.where(phantom.lungs, 30, phantom.voxels), phantom.spacing, tmp_path)
    assert status == "review" and "consolidated" in reason
    trunk = np.where(air_inside(phantom.voxels) | (phantom.voxels > 200), 30, phantom.voxels)
    assert outcome(trunk, phantom.spacing, tmp_path)[0] == "skipped"


def test_lung_masked_pictures_are_a_chest_and_keep_both_lungs(phantom, tmp_path):
    assert outcome_as_pictures(np.where(phantom.lungs, phantom.voxels, -2000), tmp_path) == ("ok", "")
    middle = outcomes(tmp_path, whole=True)[0].pixels[3]
    assert all(0.2 < (half < 200).mean() < 0.5 for half in np.hsplit(middle, 2)) and middle[0, 0] == 255


@needs_real_ct
@pytest.mark.parametrize("name", CHESTS)
@pytest.mark.parametrize("filled", ["back 60%", "back 75%", "lower half", "one lung", "all, with the trachea"])
def test_a_real_chest_with_consolidated_lungs_is_still_scored(name, filled, tmp_path):
    voxels, spacing = real(name)
    air, (z, y, x) = air_inside(voxels), np.indices(voxels.shape, sparse=True)
    rows = np.nonzero(air)[1]
    region = {
        "back 60%": y > np.percentile(rows, 40),
        "back 75%": y > np.percentile(rows, 25),
        "lower half": z > len(voxels) / 3,
        "one lung": x > 128,
        "all, with the trachea": True,
    }[filled]
    voxels = np.where(air & region, np.random.default_rng(0).normal(25, 20, voxels.shape), voxels)
    assert outcome(voxels, spacing, tmp_path)[0] in ("ok", "review")
    scored = outcomes(tmp_path, whole=True)[0].indices
    assert (scored[-1] - scored[0]) * spacing[0] > 170, "the consolidated part must be looked at"


@needs_real_ct
@pytest.mark.parametrize("name", CHESTS)
def test_a_real_chest_cut_short_or_cut_at_the_side_is_not_ok(name, tmp_path):
    voxels, spacing = real(name)
    third = len(voxels) // 3
    for part in (voxels[:third], voxels[third:], voxels[third : 2 * third], voxels[:, :, :170], voxels[:, :, 70:190]):
        status, reason = outcome(part, spacing, tmp_path)
        assert status == "review" and "partly covered" in reason


@needs_real_ct
@pytest.mark.parametrize("name", ["head-tilted", "nifti/abdomen.nii.gz"])
def test_a_head_or_an_abdomen_is_skipped_as_pictures_too(name, tmp_path):
    assert outcome_as_pictures(real(name)[0], tmp_path)[0] == "skipped"


@needs_real_ct
def test_no_scan_of_a_real_labelled_set_is_dropped():
    statuses = [status for status, _ in outcomes(REAL_CT / "cc-ccii-128")]
    assert len(statuses) == 248 and set(statuses) <= {"ok", "review"} and statuses.count("review") <= 10
