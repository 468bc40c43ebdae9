import json
import shutil

import jsonschema
import pydicom
import pytest
import timm
import torch

from custom.errors import InputError
from custom.networks.model_file import ModelFile
from tests.support import BUNDLE, REAL_CT, TINY, needs_real_ct, read_rows, run_command, run_config, workflow


def test_a_run_leaves_the_documented_files(tiny_run, phantom_sets):
    card = ModelFile(tiny_run / "model.pt").card
    assert (card.classes, card.normal_class, card.phantom) == (["covid", "normal", "pneumonia"], "normal", True)
    weights = read_rows(tiny_run / "source_weights.csv")
    assert [row["path"] for row in weights] == [
        row["path"] for row in read_rows(phantom_sets["source_dir"] / "labels.csv")
    ]
    assert len({row["weight"] for row in weights}) > 10 and all(0 <= float(row["weight"]) <= 1 for row in weights)
    tested = [row["path"] for row in read_rows(tiny_run / "split.csv") if row["split"] == "test"]
    assert [row["path"] for row in read_rows(tiny_run / "predictions.csv")] == tested
    metrics = json.loads((tiny_run / "metrics.json").read_text())
    assert {"macro_f1", "accuracy", "auc", "ece", "per_class", "confusion", "intervals"} <= set(metrics)
    assert sum(map(sum, metrics["confusion"])) == len(tested) == 3
    assert not (tiny_run / "unfinished").exists()


def test_evaluation_and_inference_repeat_the_test_predictions_with_no_flag_from_training(
    tiny_run, phantom_sets, tmp_path
):
    for config in ("evaluate", "inference"):
        flags = {"dataset_dir": phantom_sets["dataset_dir"], "checkpoint": tiny_run / "model.pt"}
        done = run_command(config, **flags, output_dir=tmp_path / config)
        assert done.returncode == 0, done.stderr
        rows = {row["path"]: row for row in read_rows(tmp_path / config / "predictions.csv")}
        assert len(rows) == 18 and {row["status"] for row in rows.values()} == {"review"}
        assert all(row["reason"].startswith("too few patients were held out") for row in rows.values())
        for tested in read_rows(tiny_run / "predictions.csv"):
            assert float(rows[tested["path"]]["p_covid"]) == pytest.approx(float(tested["p_covid"]), abs=0.02)
    right = [row["prediction"] == row["path"].split("/")[0] for row in read_rows(tmp_path / "evaluate/predictions.csv")]
    assert json.loads((tmp_path / "evaluate/metrics.json").read_text())["accuracy"] == pytest.approx(sum(right) / 18)


def test_a_phantom_model_never_says_ok_of_a_real_scan(tiny_run, phantom_sets, tmp_path):
    for file in shutil.copytree(phantom_sets["dataset_dir"] / "covid/covid-0-00", tmp_path / "real").iterdir():
        dataset = pydicom.dcmread(file)
        dataset.Manufacturer = "A scanner maker"
        dataset.save_as(file)
    run_config(
        "inference", dataset_dir=tmp_path / "real", checkpoint=tiny_run / "model.pt", output_dir=tmp_path / "out"
    )
    (row,) = read_rows(tmp_path / "out/predictions.csv")
    assert row["status"] == "review" and "trained on phantoms" in row["reason"]


def test_the_full_preset_has_the_papers_settings(phantom_sets):
    settings = workflow("train", **phantom_sets, method="cdrs").parser.get_parsed_content("settings").model_dump()
    paper = {"method": "cdrs", "preset": "full", "transfer_weight": 0.1, "learning_rate": 1e-3, "betas": (0.5, 0.999)}
    paper |= {"head_learning_rate": 1e-3, "weight_decay": 5e-4, "batch_size": 64, "epochs": 150, "dropout": 0.3}
    paper |= {"split": (0.7, 0.15, 0.15), "hidden_size": 128, "convergence_tolerance": 0.05, "frozen_stages": 0}
    paper |= {"backbone": "resnet50.a1_in1k", "source_backbone": "densenet121.ra_in1k", "pooling": "lstm"}
    paper |= {"screening": "none", "final_fit": False, "train_on_validation": False}
    assert {name: settings[name] for name in paper} == paper


def test_with_no_source_it_trains_alone_and_a_phantom_run_never_displaces_a_real_model(phantom_sets, tmp_path):
    flags = {**TINY, "epochs": 1, "bundle_root": tmp_path, "dataset_dir": phantom_sets["dataset_dir"]}
    assert run_config("train", **flags).get_parsed_content("settings").method == "nosrc"
    first = (tmp_path / "models/model.pt").read_bytes()
    run_config("train", **flags, seed=1, pooling="lstm")
    assert [file.read_bytes() for file in tmp_path.glob("models/earlier/*/model.pt")] == [first]

    model = torch.load(tmp_path / "models/model.pt")
    card = model["card"].numpy().tobytes().replace(b'"phantom": true', b'"phantom": false')
    torch.save({**model, "card": torch.tensor(list(card), dtype=torch.uint8)}, tmp_path / "models/model.pt")
    real = (tmp_path / "models/model.pt").read_bytes()
    run_config("train", **flags)
    with pytest.raises(InputError, match="holds a model trained on real scans"):
        run_config("train", **flags, output_dir=tmp_path / "models")
    assert (tmp_path / "models/model.pt").read_bytes() == real


@pytest.mark.slow
def test_a_3d_source_gets_the_targets_architecture_and_finite_differences_run(phantom_sets, tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "local.pth")
    volumes = phantom_sets["dataset_dir"]
    flags = {**TINY, "epochs": 1, "source_backbone": "resnet18", "hypergradient": "finite_differences"}
    flags |= {"method": "cdrs"}
    flags |= {"dataset_dir": volumes, "source_dir": volumes, "encoder": tmp_path / "local.pth"}
    parser = run_config("train", **flags, output_dir=tmp_path / "out")
    assert parser.get_parsed_content("source_network").settings == parser.get_parsed_content("network").settings
    assert len({row["weight"] for row in read_rows(tmp_path / "out/source_weights.csv")}) > 5


def test_a_model_of_whole_bodies_is_scored_on_whole_bodies_with_no_flag(phantom_sets, tmp_path):
    flags = {"dataset_dir": phantom_sets["source_dir"]}
    run_config("train", **TINY, **flags, lungs_only=False, output_dir=tmp_path / "model")
    for config in ("inference", "evaluate"):
        parser = run_config(config, **flags, checkpoint=tmp_path / "model/model.pt", output_dir=tmp_path / config)
        job = parser.get_parsed_content("job")
        drawn = job.prepare(job.journal.predictions()[0].scan).pixels
        assert drawn[0, 0, 0] == pytest.approx(255 * 350 / 1500, abs=4)  # the picture's own air


def test_a_target_of_single_slices_gives_a_model_that_scores_each_picture(phantom_sets, tmp_path):
    run_config("train", **TINY, dataset_dir=phantom_sets["source_dir"], output_dir=tmp_path / "model")
    flags = {"checkpoint": tmp_path / "model/model.pt", "output_dir": tmp_path / "out"}
    run_config("inference", dataset_dir=phantom_sets["source_dir"], **flags)
    assert len(read_rows(tmp_path / "out/predictions.csv")) == 20


@needs_real_ct
def test_metadata_fits_the_bundle_schema():
    schema = json.loads((REAL_CT / "meta_schema_20240725.json").read_text())
    metadata = json.loads((BUNDLE / "configs/metadata.json").read_text())
    assert [error.message for error in jsonschema.Draft7Validator(schema).iter_errors(metadata)] == []
