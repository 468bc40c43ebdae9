import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from custom.data.phantoms import chest_phantom
from custom.errors import InputError
from custom.networks.model_file import ModelFile
from tests.support import TINY, TINY_PRETRAINING, killed_and_resumed, run_config, runs_in, workflow


def test_the_full_preset_has_the_papers_settings(phantom_sets):
    settings = workflow("pretrain", dataset_dir=phantom_sets["dataset_dir"]).parser.get_parsed_content("settings")
    paper = {"backbone": "resnet50.a1_in1k", "pretrained": False, "hidden_size": 2048, "key_momentum": 0.999}
    paper |= {"temperature": 0.07, "learning_rate": 0.03, "momentum": 0.9, "weight_decay": 1e-4, "epochs": 200}
    paper |= {"batch_size": 256, "frozen_stages": 0, "crop_relations": ["global_local", "adjacent", "overlapping"]}
    assert {name: getattr(settings, name) for name in paper} == paper and settings.milestones() == [120, 160]


@pytest.mark.slow
def test_a_killed_run_resumes_with_its_queue_to_the_same_encoder(phantom_sets, tmp_path):
    flags = {**TINY_PRETRAINING, "epochs": 10, "dataset_dir": phantom_sets["dataset_dir"]}
    whole, broken = killed_and_resumed("pretrain", tmp_path, **flags)
    torch.testing.assert_close(torch.load(broken / "model.pt"), torch.load(whole / "model.pt"), rtol=0, atol=0)
    client, (run,) = runs_in(broken)
    rates, spreads = (
        [point.value for point in client.get_metric_history(run.info.run_id, name)]
        for name in ("learning_rate", "embedding_spread")
    )
    assert rates == pytest.approx([0.03] * 6 + [0.003] * 2 + [0.0003] * 2) and len(spreads) == 10


def test_deeplesion_pictures_are_read_in_hu_and_masks_and_broken_files_are_left_out(tmp_path, caplog):
    voxels, lungs, *_ = chest_phantom("normal", np.random.default_rng(0), slices=20)
    (folder := tmp_path / "data/000001_01_01").mkdir(parents=True)
    for index, pixels in enumerate(voxels):
        Image.fromarray((pixels.astype(int) + 32768).astype(np.uint16)).save(folder / f"{index:03d}.png")
    Image.fromarray((voxels[10] > -500).astype(np.uint8) * 255).save(tmp_path / "data/mask.png")
    (tmp_path / "data/cut.png").write_bytes((folder / "000.png").read_bytes()[:900])
    parser = run_config("pretrain", **TINY_PRETRAINING, dataset_dir=tmp_path / "data", output_dir=tmp_path / "out")
    assert "cut.png cannot be read" in caplog.text and "mask.png: a mask" in caplog.text
    slices = parser.get_parsed_content("data").slices
    assert len(slices) == len(parser.get_parsed_content("network").queue.keys) == 20
    drawn = slices.batch([10]).slices
    assert drawn[drawn < 100].median().item() == pytest.approx(
        (1050 + np.median(voxels[10][lungs[10]])) / 900 * 255, abs=15
    )


def test_slices_are_streamed_from_the_right_scans(pretraining):
    slices = pretraining.get_parsed_content("data").slices
    whole = np.concatenate([slices.cache(scan).pixels for scan in slices.scans])
    rows = np.random.default_rng(0).permutation(len(whole))
    assert (slices.batch(rows.tolist()).slices[:, 0].numpy() == whole[rows]).all()


@pytest.mark.parametrize(
    "ablation", [{"augment": False}, {"hidden_size": 0}, {"crop_relations": "adjacent"}, {"resize": False}]
)
def test_each_ablation_changes_what_is_learned(ablation, pretraining, tiny_encoder, tmp_path):
    folders = pretraining.get_parsed_content("folders")
    flags = {"dataset_dir": folders.dataset, "cache_dir": folders.cache, "output_dir": tmp_path}
    run_config("pretrain", **TINY_PRETRAINING, **flags, **ablation)
    losses = [json.loads((run / "metrics.json").read_text())["loss/contrastive"] for run in (tmp_path, folders.output)]
    assert abs(losses[0] - losses[1]) > 1e-3


def test_the_encoder_starts_three_level_training_and_brings_its_backbone(tiny_encoder, phantom_sets, tmp_path):
    flags = {name: value for name, value in TINY.items() if "backbone" not in name} | {"frozen_stages": 2, "epochs": 1}
    run_config("train", **flags, **phantom_sets, encoder=tiny_encoder, source_encoder=tiny_encoder, output_dir=tmp_path)
    start, trained = (ModelFile(path).encoder_state() for path in (tiny_encoder, tmp_path / "model.pt"))
    unchanged = {name.split(".")[1] for name in start if "conv1.weight" in name and start[name].equal(trained[name])}
    assert "layer1" in unchanged and "layer4" not in unchanged
    with pytest.raises(InputError, match="holds a test_resnet, not a resnet18"):
        run_config(
            "train", **flags, **phantom_sets, encoder=tiny_encoder, backbone="resnet18", output_dir=tmp_path / "o"
        )


def test_an_encoder_is_not_taken_for_a_classifier(tiny_encoder, phantom_sets, tmp_path):
    assert not (tiny_encoder.parents[2] / "models").exists()
    with pytest.raises(InputError, match="pre-trained encoder, and knows no classes"):
        run_config("inference", dataset_dir=phantom_sets["dataset_dir"], checkpoint=tiny_encoder, output_dir=tmp_path)


def test_too_few_slices_and_unknown_relations_are_refused(phantom_sets, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(phantom_sets["source_dir"] / "000.png", tmp_path / "data")
    flags = {**TINY_PRETRAINING, "dataset_dir": tmp_path / "data"}
    with pytest.raises(InputError, match="has 1 CT slices"):
        run_config("pretrain", **flags, output_dir=tmp_path / "first")
    with pytest.raises(InputError, match=r"--crop_relations 'nearby'.*'adjacent'"):
        run_config("pretrain", **flags, crop_relations="nearby", output_dir=tmp_path / "second")
