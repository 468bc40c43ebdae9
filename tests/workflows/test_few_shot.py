import json
import shutil

import nibabel
import numpy as np
import pytest
import torch

from custom.data.discovery import find_scans
from custom.data.phantom_sets import nifti_image
from custom.errors import InputError
from custom.networks.model_file import ModelFile
from tests.support import TINY_FEW_SHOT, TINY_PRETRAINING, killed_and_resumed, read_rows, run_config, workflow


def few_shot(output, **flags):
    parser = run_config("fewshot", **{**TINY_FEW_SHOT, **flags}, output_dir=output)
    return parser.get_parsed_content("train#trainer"), json.loads((output / "metrics.json").read_text())


def test_the_defaults_are_the_papers(phantom_sets):
    settings = workflow("fewshot", dataset_dir=phantom_sets["dataset_dir"]).parser.get_parsed_content("settings")
    assert (settings.image_size, settings.folds, settings.shots) == (512, 10, list(range(1, 11)))
    assert (settings.protocol, settings.method, settings.backbone) == ("paper", "prototypical", "resnet50.a1_in1k")


def test_a_run_leaves_metrics_a_report_and_a_model_that_inference_uses(phantom_sets, tiny_encoder, tmp_path):
    data = shutil.copytree(phantom_sets["dataset_dir"], tmp_path / "data")
    (data / "covid").rename(data / "<b>$covid$")
    engine, metrics = few_shot(tmp_path / "run", dataset_dir=data, encoder=tiny_encoder, shots=[1, 3, 9])
    assert list(metrics["shots"]) == ["1", "3"] and metrics["patients_seen_by_encoder"] == 0
    found = metrics["shots"]["3"]
    assert {"macro_f1", "accuracy", "precision", "recall", "auc", "ece"} == set(found["intervals"]) < set(found)
    assert found["accuracy"] == pytest.approx((engine.logits[1].argmax(dim=2).numpy() == engine.pool.labels).mean())
    held_out = [row["prediction"] for row in read_rows(tmp_path / "run/predictions.csv")]
    assert held_out == [found["classes"][label] for label in engine.logits[1, 0].argmax(dim=1)]
    assert 9 < found["labels_used"] <= 12
    page = (tmp_path / "run/report.html").read_text()
    assert page.count("data:image/png") == 2 and "phantom results" in page and "<b>$covid" not in page

    run_config("inference", dataset_dir=data, checkpoint=tmp_path / "run/model.pt", output_dir=tmp_path / "out")
    rows = read_rows(tmp_path / "out/predictions.csv")
    expected = (
        ModelFile(tmp_path / "run/model.pt").card.calibration["sharpness"] * engine.tuner.logits(range(18), range(18))
    ).softmax(dim=1)
    assert [float(row["p_normal"]) for row in rows] == pytest.approx(expected[:, 1].tolist(), abs=1e-3)


@pytest.mark.parametrize("method", ["prototypical", "supervised"])
@pytest.mark.parametrize("protocol", ["paper", "strict"])
def test_what_a_fit_may_not_see_cannot_change_it(protocol, method, phantom_sets, tmp_path):
    """Every case that the first fold's fit must not see is replaced by noise, but for one that is asked about."""
    flags = {"protocol": protocol, "method": method, "shots": 2, "output_dir": tmp_path}
    job = workflow("fewshot", **TINY_FEW_SHOT, **flags, dataset_dir=phantom_sets["dataset_dir"])
    job.initialize()
    engine = job.parser.get_parsed_content("train#trainer")
    engine.state.epoch = 1
    engine._iteration(engine, [(0, 0)])
    asked, *rest = engine.tested()
    expected, cases = engine.logits[0, 0, asked].clone(), engine.tuner.cases
    hidden = set(range(18)) - {asked, *engine.last_support} if protocol == "strict" else set(rest)
    intact, spoiled = cases.cache.pixels, {cases.scans[row].identity() for row in hidden}

    def noisy(scan):
        pixels = intact(scan)
        return (
            np.random.default_rng(0).integers(256, size=pixels.shape, dtype=np.uint8)
            if scan.identity() in spoiled
            else pixels
        )

    cases.cache.pixels, earlier = noisy, engine.logits.clone()
    engine._iteration(engine, [(0, 0)])
    assert engine.logits[0, 0, asked].equal(expected) and not engine.logits.equal(earlier)
    assert engine.labels_used[0, 0, 0] == 6 if protocol == "strict" else engine.labels_used[0, 0, 0] > 6


@pytest.mark.parametrize(("method", "moves"), [("frozen", False), ("linear", False), ("supervised", True)])
def test_only_fine_tuning_moves_the_encoder(method, moves, phantom_sets, tiny_encoder, tmp_path):
    flags = {"dataset_dir": phantom_sets["source_dir"], "encoder": tiny_encoder, "protocol": "strict", "shots": [1, 2]}
    metrics = few_shot(tmp_path, **flags, method=method)[1]
    start, model = ModelFile(tiny_encoder).encoder_state(), ModelFile(tmp_path / "model.pt")
    assert any(not value.equal(start[name]) for name, value in model.encoder_state().items()) == moves
    assert [found["labels_used"] for found in metrics["shots"].values()] == [2, 4] and model.card.takes == "slices"


def test_patients_from_pre_training_are_never_tested_even_in_another_format(phantom_sets, tmp_path):
    data = phantom_sets["dataset_dir"]
    (tmp_path / "unlabelled").mkdir()
    for label in ("covid", "normal"):
        volume = find_scans(data / label / f"{label}-0-00")[0].open()
        voxels = np.stack([volume.read(index) for index in range(volume.count)]).astype(np.int16)
        nibabel.save(nifti_image(voxels, (12, 3.75, 3.75)), tmp_path / f"unlabelled/{label}.nii")
    flags = {**TINY_PRETRAINING, "slices": None, "image_size": 40}
    run_config("pretrain", **flags, dataset_dir=tmp_path / "unlabelled", output_dir=tmp_path / "pre")
    metrics = few_shot(tmp_path / "run", dataset_dir=data, encoder=tmp_path / "pre/model.pt")[1]
    untested = [row["path"] for row in read_rows(tmp_path / "run/split.csv") if row["split"] == "train"]
    assert untested == ["covid/covid-0-00", "normal/normal-0-00"] and metrics["shots"]["1"]["patients"] == 16
    with pytest.raises(InputError, match="learned from every patient of class 'covid'"):
        few_shot(tmp_path / "again", dataset_dir=data, encoder=tmp_path / "run/model.pt")


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_results(phantom_sets, tmp_path):
    flags = {**TINY_FEW_SHOT, "folds": 6, "episodes": 6, "dataset_dir": phantom_sets["dataset_dir"]}
    whole, broken = killed_and_resumed("fewshot", tmp_path, **flags)
    torch.testing.assert_close(torch.load(broken / "model.pt"), torch.load(whole / "model.pt"), rtol=0, atol=0)
    for name in ("metrics.json", "report.html"):
        assert (broken / name).read_bytes() == (whole / name).read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"protocol": "loose"}, "Choose from: paper, strict"),
        ({"method": "cdrs"}, "Choose from: prototypical"),
        ({"shots": 0}, "--shots 0"),
        ({"shots": 5}, "smallest class has 4 case"),
        ({"ways": 4}, "--ways 4"),
        ({"learning_rate": 1e20}, "diverged"),
    ],
)
def test_bad_settings_are_named(flags, message, phantom_sets, tmp_path):
    with pytest.raises(InputError, match=message):
        few_shot(tmp_path, dataset_dir=phantom_sets["dataset_dir"], **flags)
