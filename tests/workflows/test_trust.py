"""Calibration, review and the report, through training, evaluation and inference."""

import json
import shutil

import nibabel
import numpy as np
import pytest

from custom.data.phantom_sets import nifti_image
from custom.data.phantoms import CLASSES, chest_phantom
from custom.errors import InputError
from custom.files import csv_bytes
from custom.networks.model_file import ModelFile
from tests.support import TINY, read_rows, run_config


def save_phantom(path, label, generator, noise=0):
    phantom = chest_phantom(label, generator, slices=10, size=96)
    path.parent.mkdir(parents=True, exist_ok=True)
    voxels = phantom.voxels + (noise * generator.normal(size=(10, 96, 1))).astype(np.int16)
    nibabel.save(nifti_image(voxels, phantom.spacing), path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`data`, with enough patients to calibrate on, and `run`, trained on it."""
    folder, generator = tmp_path_factory.mktemp("trust"), np.random.default_rng(0)
    for label in CLASSES:
        for number in range(30):
            save_phantom(folder / f"data/{label}/{number}.nii", label, generator)
    run_config("train", **TINY, dataset_dir=folder / "data", output_dir=folder / "run", cache_dir=folder / "cache")
    return folder


def score(config, folder, dataset, output, **flags):
    run_config(config, dataset_dir=dataset, checkpoint=folder / "run/model.pt", output_dir=output, **flags)
    return read_rows(output / "predictions.csv")


def test_calibration_rests_on_its_own_patients_and_the_weights_do_not(folder, tmp_path):
    """The saved split is used again, with the labels of one part rotated."""
    rows, first = read_rows(folder / "run/split.csv"), ModelFile(folder / "run/model.pt")
    assert first.card.calibration["patients"] == sum(row["split"] == "calibration" for row in rows) >= 20
    for part in ("calibration", "test"):
        relabelled = [
            (folder / "data" / row["path"], CLASSES[CLASSES.index(row["label"]) - (row["split"] == part)], row["split"])
            for row in rows
        ]
        (tmp_path / f"{part}.csv").write_bytes(csv_bytes([("path", "label", "split"), *relabelled]))
        flags = {"dataset_dir": tmp_path / f"{part}.csv", "output_dir": tmp_path / part, "cache_dir": folder / "cache"}
        run_config("train", **TINY, **flags)
        second = ModelFile(tmp_path / part / "model.pt")
        assert all(value.equal(first.state[name]) for name, value in second.state.items() if name != "card")
        assert (second.card.calibration == first.card.calibration) == (part == "test")


def test_scans_with_streaks_are_unfamiliar_and_those_like_the_training_data_are_not(folder, tmp_path):
    generator = np.random.default_rng(1)
    for number in range(12):
        save_phantom(tmp_path / f"new/{number}.nii", CLASSES[number % 3], generator, noise=200 * (number >= 9))
    rows = score("inference", folder, tmp_path / "new", tmp_path / "out")
    unfamiliar = [row["status"] == "review" and "unlike the model's training data" in row["reason"] for row in rows]
    assert all(unfamiliar[9:]) and sum(unfamiliar[:9]) <= 1


def test_a_target_sensitivity_is_applied_to_normal_answers_and_rescores_a_finished_folder(folder, tmp_path):
    before = score("inference", folder, folder / "data", tmp_path, report=False)
    after = score("inference", folder, folder / "data", tmp_path, report=False, target_sensitivity=0.99)
    changed = [row["prediction"] for row, old in zip(after, before, strict=True) if row["reason"] != old["reason"]]
    assert changed == ["normal"] * sum(row["prediction"] == "normal" for row in after) != []
    with pytest.raises(InputError, match="--target_sensitivity 95"):
        score("inference", folder, folder / "data", tmp_path / "other", target_sensitivity=95)


def test_evaluation_states_who_was_trained_on_even_under_other_names(folder, tmp_path, caplog):
    rows = read_rows(folder / "run/split.csv")
    for number, row in enumerate([row for row in rows if row["split"] == "test"]):
        (tmp_path / "data" / row["label"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "data" / row["path"], tmp_path / "data" / row["label"] / f"held-out-{number}.nii")
    score("evaluate", folder, tmp_path / "data", tmp_path / "out")
    assert "flatter" not in caplog.text + (tmp_path / "out/report.html").read_text()
    trained = next(row for row in rows if row["split"] == "train")
    shutil.copy(folder / "data" / trained["path"], tmp_path / "data" / trained["label"] / "renamed.nii")
    score("evaluate", folder, tmp_path / "data", tmp_path / "out")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["patients_seen_in_training"] == 1
    assert "was trained on 1 of these" in (tmp_path / "out/report.html").read_text()


def test_adapt_calibrates_afresh_on_patients_that_are_new_to_the_model(folder, tiny_run, phantom_sets, tmp_path):
    few, many, model = phantom_sets["dataset_dir"], folder / "data", folder / "run/model.pt"
    tested = sum(row["split"] == "test" for row in read_rows(folder / "run/split.csv"))
    for checkpoint, dataset, patients in [(model, few, 18), (tiny_run / "model.pt", many, 90), (model, many, tested)]:
        flags = {"checkpoint": checkpoint, "episodes": 1, "folds": 2, "device": "cpu", "cache_dir": folder / "cache"}
        run_config("adapt", **flags, dataset_dir=dataset, output_dir=tmp_path / str(patients))
        calibration = ModelFile(tmp_path / str(patients) / "model.pt").card.calibration
        assert (calibration["patients"], bool(calibration["typical"])) == (patients, patients >= 20)


def test_training_again_from_a_model_does_not_calibrate_on_its_patients(folder, tmp_path):
    flags = {"encoder": folder / "run/model.pt", "seed": 1, "epochs": 1, "cache_dir": folder / "cache"}
    run_config("train", **TINY | flags, dataset_dir=folder / "data", output_dir=tmp_path)
    parts = zip(read_rows(folder / "run/split.csv"), read_rows(tmp_path / "split.csv"), strict=True)
    moves = [(old["split"] == "test", new["split"]) for old, new in parts]
    assert ModelFile(tmp_path / "model.pt").card.calibration["patients"] == moves.count((True, "calibration"))
    assert json.loads((tmp_path / "metrics.json").read_text())["patients_seen_in_training"] == moves.count(
        (False, "test")
    )


def test_the_training_report_has_every_part(tiny_run):
    page = (tiny_run / "report.html").read_text()
    parts = ["Sensitivity", "By patient", "Confusion", "reliability diagram", "Worst mistakes", "stopping statistic"]
    parts += [
        "Least useful source images",
        "Audit of the data",
        "Too few patients were held out",
        "trained on phantoms",
    ]
    assert [part for part in parts if part not in page] == []
