import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from custom.data.phantom_sets import nifti_image, write_phantom_scans
from custom.data.phantoms import chest_phantom
from tests.support import read_rows, run_config


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    script, folder = Path(sys.executable).with_name("pneumonia-ct"), tmp_path_factory.mktemp("demo")
    return subprocess.run([script, "demo", "--device", "cpu"], cwd=folder, capture_output=True, text=True), folder


def test_the_demo_learns_the_phantoms_and_says_where_the_results_are(demo):
    done, tmp_path = demo
    assert done.returncode == 0, done.stderr
    assert "training on generated phantom scans" in done.stdout and str(tmp_path / "runs/demo/scored") in done.stdout
    rows = read_rows(tmp_path / "runs/demo/scored/predictions.csv")
    assert len(rows) == 12
    assert sum(row["prediction"] == row["path"].split("/")[0] for row in rows) >= 10


def test_the_demo_gives_its_spoiled_source_pictures_the_lowest_weights(demo):
    run = demo[1] / "runs/demo/training"
    flaws = np.array([row["flaw"] for row in read_rows(run / "phantoms/source/labels.csv")])
    weights = np.array([float(row["weight"]) for row in read_rows(run / "source_weights.csv")])
    for flaw in ("flipped label", "drawn over", "not a chest"):
        chosen = np.isin(flaws, ["", flaw])
        assert roc_auc_score(flaws[chosen] == "", weights[chosen]) > 0.85, flaw


@pytest.mark.parametrize("adapted", [False, True])
def test_three_diseased_slices_among_eighty_are_not_averaged_away(demo, adapted, tmp_path):
    model = demo[1] / "runs/demo/training/model.pt"
    if adapted:
        write_phantom_scans(tmp_path / "few", patients_per_class=3, seed=7)
        run_config("adapt", checkpoint=model, dataset_dir=tmp_path / "few", output_dir=tmp_path / "new", episodes=0)
        model = tmp_path / "new/model.pt"
    (tmp_path / "scans").mkdir()
    for label in ("covid", "normal", "pneumonia"):
        host, donor = (chest_phantom(one, np.random.default_rng(3), slices=80) for one in ("normal", label))
        host.voxels[40:43] = donor.voxels[40:43]
        nibabel.save(nifti_image(host.voxels, host.spacing), tmp_path / f"scans/{label}.nii")
    run_config("inference", dataset_dir=tmp_path / "scans", checkpoint=model, output_dir=tmp_path / "out")
    assert [float(row["p_normal"]) > 0.5 for row in read_rows(tmp_path / "out/predictions.csv")] == [False, True, False]
