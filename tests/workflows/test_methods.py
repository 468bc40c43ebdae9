import json
import shutil

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

from custom.data.phantom_sets import write_phantom_scans
from custom.engines.compute import Compute
from custom.errors import InputError
from tests.support import BUNDLE, TINY, read_rows, run_config, workflow

METHODS = json.loads((BUNDLE / "configs/train.json").read_text())["methods"]
ARCHITECTURES = ("same_resnet", "same_densenet", "no_lstm", "densenet3d")
LEARNS_WEIGHTS = ("cdrs", "oml", "mtl", "ws", "regw", "rege", "pl", "ps")


@pytest.fixture(scope="module")
def train(phantom_sets, tmp_path_factory):
    common = {**TINY, **phantom_sets, "epochs": 1, "report": False, "cache_dir": tmp_path_factory.mktemp("cache")}

    def run(**flags):
        run_config("train", **common | flags, output_dir=(output := tmp_path_factory.mktemp("run")))
        return output

    return run


@pytest.fixture(scope="module")
def runs(train):
    return {method: train(method=method) for method in ("nosrc", "screened")}


@pytest.fixture(scope="module")
def all_runs(train, runs):
    return runs | {method: train(method=method) for method in METHODS if method not in (*ARCHITECTURES, *runs)}


def state_of(run):
    return {name: value for name, value in torch.load(run / "model.pt").items() if name != "card"}


@pytest.mark.slow
def test_every_method_ends_with_an_encoder_of_its_own(all_runs):
    encoders = {state_of(run)["encoder.backbone.layer4.0.conv1.weight"].numpy().tobytes() for run in all_runs.values()}
    assert len(encoders) == len(all_runs) == 14


@pytest.mark.slow
def test_only_the_methods_that_should_weigh_the_source_do(all_runs):
    weights = {method: read_rows(run / "source_weights.csv") for method, run in all_runs.items() if method != "nosrc"}
    varied = {method for method, rows in weights.items() if len({row["weight"] for row in rows}) > 1}
    assert varied == {*LEARNS_WEIGHTS, "screened", "cleanlab"}


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("same_resnet", ("resnet50", "resnet50", "lstm")),
        ("same_densenet", ("densenet121", "densenet121", "lstm")),
        ("no_lstm", ("resnet50", "densenet121", "mean")),
    ],
)
def test_the_architecture_ablations_are_the_papers(method, expected, phantom_sets):
    settings = workflow("train", **phantom_sets, method=method).parser.get_parsed_content("settings")
    assert (settings.backbone.split(".")[0], settings.source_backbone.split(".")[0], settings.pooling) == expected


@pytest.mark.slow
def test_the_3d_densenet_trains_and_its_model_scores_a_folder(train, phantom_sets, tmp_path):
    run = train(method="densenet3d", backbone="pixels", image_size=32, report=True)
    assert state_of(run)["head.densenet.features.conv0.weight"].shape == (64, 1, 7, 7, 7)
    run_config("inference", dataset_dir=phantom_sets["dataset_dir"], checkpoint=run / "model.pt", output_dir=tmp_path)
    scored = {row["path"]: float(row["p_covid"]) for row in read_rows(tmp_path / "predictions.csv")}
    for row in read_rows(run / "predictions.csv"):
        assert scored[row["path"]] == pytest.approx(float(row["p_covid"]), abs=0.01)


def test_a_source_of_no_weight_leaves_the_model_of_no_source(train, runs):
    unweighted = train(method="pooled", **{"weighting#start": 0.0})
    torch.testing.assert_close(state_of(unweighted), state_of(runs["nosrc"]))


def test_a_source_of_mostly_junk_is_not_learned_from(train, runs, phantom_sets, tmp_path, caplog):
    source, generator = shutil.copytree(phantom_sets["source_dir"], tmp_path / "source"), np.random.default_rng(0)
    for file in sorted(source.glob("*.png"))[6:]:
        Image.fromarray(generator.integers(256, size=(6, 6), dtype=np.uint8)).resize((96, 96)).save(file)
    torch.testing.assert_close(state_of(train(source_dir=source)), state_of(runs["nosrc"]))
    assert "most of it does not look like sound chest slices" in caplog.text


def test_a_small_source_gets_a_small_share_unless_one_is_given(phantom_sets, tmp_path):
    for given, expected in ((None, 2 * 20 / (15 * TINY["slices"])), (5, 5)):
        flags = {**TINY, **phantom_sets, "transfer_weight": given, "output_dir": tmp_path / str(given)}
        assert workflow("train", **flags).parser.get_parsed_content("train#trainer").transfer_weight == expected


def test_baselines_train_on_the_validation_scans_and_the_papers_method_does_not(phantom_sets, tmp_path):
    for method, expected in (("nosrc", {"train", "validation"}), ("cdrs", {"train"})):
        parser = workflow("train", **TINY, **phantom_sets, method=method, output_dir=tmp_path / method).parser
        assert {case.split for case in parser.get_parsed_content("data").train.data} == expected


def test_source_labels_are_used_only_as_the_label_map_says(train, runs, phantom_sets, tmp_path, caplog):
    renamed = shutil.copytree(phantom_sets["source_dir"], tmp_path / "source") / "labels.csv"
    renamed.write_text(renamed.read_text().replace("covid", "1").replace("normal", "2"))
    unmapped = train(source_dir=renamed.parent, report=True)
    assert "1, 2 examples teach the model nothing" in caplog.text and "--label_map" in caplog.text
    assert "1, 2 examples taught the model nothing" in (unmapped / "report.html").read_text()
    torch.testing.assert_close(state_of(unmapped), state_of(runs["nosrc"]))
    assert (unmapped / "source_weights.csv").exists()
    mapped = train(source_dir=renamed.parent, label_map={1: "COVID", "2": ["normal"]})
    torch.testing.assert_close(state_of(mapped), state_of(runs["screened"]))
    with pytest.raises(InputError, match="no target class"):
        train(source_dir=renamed.parent, label_map={"1": "flu"})


def test_another_scan_of_a_held_out_patient_is_left_out_of_the_source(train, runs, phantom_sets, tmp_path):
    source = tmp_path / "source"
    write_phantom_scans(source, patients_per_class=3, seed=9)
    target = phantom_sets["dataset_dir"]
    rows = [row for row in read_rows(runs["nosrc"] / "split.csv") if (target / row["path"]).is_dir()]
    for name, trains in (("covid-9-00", False), ("covid-9-02", True)):
        patient = next(row["path"].split("/")[1] for row in rows if (row["split"] == "train") == trains)
        for file in (source / "covid" / name).iterdir():
            dataset = pydicom.dcmread(file)
            dataset.PatientID = patient
            dataset.save_as(file)
    used = [row["path"] for row in read_rows(train(source_dir=source) / "source_weights.csv")]
    assert len(used) == 8 and "covid/covid-9-00" not in used


def test_each_test_slice_is_listed_with_its_nearest_source_images(phantom_sets, tmp_path):
    parser = run_config("train", **TINY, **phantom_sets, mixed_precision=False, output_dir=tmp_path)
    data, encoder, rows = parser.get_parsed_content("data"), parser.get_parsed_content("network").encoder, []
    source = Compute("cpu", False).encode(encoder, data.source.batch(range(len(data.source))).slices)
    for row in range(len(data.test)):
        for features in Compute("cpu", False).encode(encoder, data.test.batch([row]).slices):
            rows += (source - features).norm(dim=1).sort().values[:4].tolist()
    listed = read_rows(tmp_path / "nearest_source.csv")
    assert [float(row["distance"]) for row in listed] == pytest.approx(rows, abs=2e-3)
    assert "Nearest source images" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("method", "preset", "rounds"), [("cdrs", "full", False), ("cdrs", "small", True), ("screened", "full", True)]
)
def test_bfloat16_is_the_default_only_where_the_hypergradient_survives_it(method, preset, rounds):
    machine = workflow("train", method=method, preset=preset).parser.get_parsed_content("machine")
    assert machine.mixed_precision == rounds
