import numpy as np
import pydicom
import pytest

from custom.data.discovery import find_scans
from custom.data.phantoms import chest_phantom
from custom.data.preprocessing import ScanPreprocessing
from tests.encodings import ENCODINGS, Truth, plain
from tests.support import REAL_CT, needs_real_ct, read_rows, run_config

PREPROCESSING = ScanPreprocessing(size=128, slices=12)


def prepared(folder):
    (scan,) = find_scans(folder)
    return PREPROCESSING(scan, expect="volumes")


@pytest.fixture(scope="module")
def phantom(tmp_path_factory):
    made, folder = chest_phantom("pneumonia", np.random.default_rng(0), slices=30), tmp_path_factory.mktemp("plain")
    scan = Truth.of(made.voxels, made.spacing)
    plain(scan, folder)
    return scan, prepared(folder)


@pytest.mark.parametrize("name", ENCODINGS)
def test_every_encoding_of_a_phantom_gives_the_same_tensor(phantom, name, tmp_path):
    scan, expected = phantom
    ENCODINGS[name](scan, tmp_path / name)
    found = prepared(tmp_path / name)
    assert (found.doubts, found.indices) == ([], expected.indices)
    assert np.array_equal(found.pixels, expected.pixels)


@needs_real_ct
def test_every_encoding_of_a_real_scan_gives_the_same_probabilities_and_a_misreading_does_not(real_model, tmp_path):
    files = next((REAL_CT / "hospital").glob("Lung_Dx*/*/*B40f*")).iterdir()
    slices = sorted(map(pydicom.dcmread, files), key=lambda dataset: -dataset.ImagePositionPatient[2])
    voxels = np.stack([dataset.pixel_array.astype(np.int16) - 1024 for dataset in slices])
    scan, export = Truth.of(voxels, (8.0, *map(float, slices[0].PixelSpacing))), tmp_path / "export"
    export.mkdir()
    for name, write in ENCODINGS.items():
        write(scan, export / name)
    misread = {"upside_down": voxels[:, ::-1], "mirrored": voxels[:, :, ::-1], "wrong_hu": voxels + 200}
    for name, wrong in misread.items():
        plain(Truth.of(wrong, scan.spacing), export / name)

    run_config("inference", dataset_dir=export, checkpoint=real_model, output_dir=tmp_path / "out", report=False)
    rows = read_rows(tmp_path / "out/predictions.csv")
    assert len(rows) == len(ENCODINGS) + len(misread)
    found = {
        row["path"].split("/")[0]: np.array([float(row[f"p_{c}"]) for c in ("CP", "NCP", "Normal")]) for row in rows
    }
    change = {name: np.abs(values - found["plain"]).max() for name, values in found.items()}
    print(found["plain"], len(ENCODINGS), max(map(change.get, ENCODINGS)), {name: change[name] for name in misread})
    assert found["plain"].max() < 0.95, "a saturated model would hide a misreading"
    assert max(map(change.get, ENCODINGS)) <= 0.01 < min(change["upside_down"], change["wrong_hu"])
    expected = prepared(export / "plain").pixels
    assert {name for name in found if not np.array_equal(prepared(export / name).pixels, expected)} == set(misread)
