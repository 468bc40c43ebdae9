import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from easyfsl.methods import PrototypicalNetworks

from custom.errors import InputError
from custom.networks.model_file import ModelFile
from custom.workflows.adaptation import verdict
from tests.support import read_rows, run_config


def adapted(output, **flags):
    parser = run_config("adapt", **{"episodes": 2, "device": "cpu", **flags}, output_dir=output)
    return parser, json.loads((output / "metrics.json").read_text())


@pytest.mark.slow
def test_the_command_turns_a_model_of_volumes_into_one_of_slices_with_a_new_class(tiny_run, phantom_sets, tmp_path):
    for row in read_rows(phantom_sets["source_dir"] / "labels.csv"):
        (folder := tmp_path / "2024" / row["label"].replace("covid", "fibrosis")).mkdir(parents=True, exist_ok=True)
        shutil.copy(phantom_sets["source_dir"] / row["path"], folder)
    flags = ["--checkpoint", tiny_run / "model.pt", "--dataset_dir", "2024", "--output_dir", "new", "--preset", "small"]
    command = [Path(sys.executable).with_name("pneumonia-ct"), "adapt", *flags]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "by prototypes on the untouched encoder" in done.stdout and "cannot answer covid or pneumonia" in done.stdout
    run_config(
        "inference", dataset_dir=tmp_path / "2024", checkpoint=tmp_path / "new/model.pt", output_dir=tmp_path / "o"
    )
    rows = read_rows(tmp_path / "o/predictions.csv")
    assert len(rows) == 20 and {row["prediction"] for row in rows} == {"fibrosis", "normal"}


def test_before_is_what_evaluating_the_old_model_gives(tiny_run, phantom_sets, tmp_path, caplog):
    flags = {"dataset_dir": phantom_sets["dataset_dir"], "checkpoint": tiny_run / "model.pt", "mixed_precision": False}
    metrics = adapted(tmp_path / "new", **flags)[1]
    run_config("evaluate", **flags, output_dir=tmp_path / "old")
    assert metrics["before"]["confusion"] == json.loads((tmp_path / "old/metrics.json").read_text())["confusion"]
    assert metrics["patients_seen_by_encoder"] == 15 and "flatter" in caplog.text
    assert ModelFile(tmp_path / "new/model.pt").card.takes == "volumes"


def test_each_patient_is_left_out_of_both_fine_tuning_and_prototypes(tiny_encoder, phantom_sets, tmp_path):
    """With twice the same patient in a class, any leak would make the answers right."""
    rows = [f"{index:03d}.png,{'ab'[index // 2 % 2]},{index // 2}" for index in range(20)]
    data = shutil.copytree(phantom_sets["source_dir"], tmp_path / "data")
    (data / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    parser, metrics = adapted(tmp_path / "new", dataset_dir=data, checkpoint=tiny_encoder, learning_rate=0.01)
    tuner, data = parser.get_parsed_content("tuner"), parser.get_parsed_content("data")

    def answers(patient):
        scans, others = tuner.features(range(20)), data.patients != patient
        labels = data.cases.labels[others]
        centre = sum(scans[others][labels == label].mean(dim=0) for label in range(2)) / 2
        theirs = PrototypicalNetworks(feature_centering=centre, feature_normalization=2)
        theirs.process_support_set(scans[others], labels)
        return theirs(scans[~others]).argmax(dim=1).numpy() == data.labels[~others]

    tuner.reset()
    assert metrics["before"]["accuracy"] == pytest.approx(np.mean([answers(patient) for patient in range(1, 11)]))
    right = []
    for patient in range(1, 11):
        (fold,) = set(data.folds[data.patients == patient].tolist())
        used = tuner.tune(data.pool.only(np.flatnonzero(data.folds != fold).tolist()), (0, fold + 1))
        assert used and patient not in data.patients[list(used)]
        right.append(answers(patient))
    assert metrics["after"]["accuracy"] == pytest.approx(np.mean(right))


def test_adapting_into_the_models_own_folder_keeps_the_old_model(tiny_run, phantom_sets, tmp_path):
    shutil.copy(tiny_run / "model.pt", tmp_path)
    adapted(tmp_path, dataset_dir=phantom_sets["dataset_dir"], checkpoint=tmp_path / "model.pt")
    assert [file.read_bytes() for file in tmp_path.glob("earlier/*/model.pt")] == [(tiny_run / "model.pt").read_bytes()]


def test_a_class_of_one_patient_is_refused(tiny_run, phantom_sets, tmp_path):
    for name in ("covid/covid-0-00", "covid/covid-0-02", "normal/normal-0-00"):
        shutil.copytree(phantom_sets["dataset_dir"] / name, tmp_path / "data" / name)
    with pytest.raises(InputError, match="'normal' has too few patients"):
        adapted(tmp_path / "out", dataset_dir=tmp_path / "data", checkpoint=tiny_run / "model.pt")


@pytest.mark.parametrize(
    ("better", "worse", "words"), [(0, 0, "chance"), (5, 0, "chance"), (6, 0, "Adapting helped"), (1, 9, "worse")]
)
def test_the_verdict_needs_more_than_a_lucky_few(better, worse, words):
    assert words in verdict(better, worse)
