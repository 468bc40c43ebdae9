"""Every workflow on a GPU, held to the CPU."""

import numpy as np
import pytest
import torch

from custom.data.phantom_sets import write_phantom_scans
from tests.support import TINY, TINY_FEW_SHOT, TINY_PRETRAINING, needs_gpu, probabilities_of, read_rows, run_config

pytestmark = needs_gpu
GPU = {"device": "cuda"}


def assert_both_devices_score_alike(model, scans, folder):
    found = []
    for device, mixed_precision in (("cpu", False), ("cuda", True)):
        flags = {"device": device, "mixed_precision": mixed_precision, "output_dir": folder / device}
        run_config("inference", checkpoint=model, dataset_dir=scans, **flags)
        found.append([probabilities_of(row) for row in read_rows(folder / device / "predictions.csv")])
    assert np.ptp(found[0], axis=0).max() > 0
    np.testing.assert_allclose(*found, atol=0.02)


@pytest.mark.parametrize("method", ["screened", "cdrs", "ws", "pl"])
@pytest.mark.parametrize("pooling", ["mean", "lstm"])
def test_a_model_trained_on_a_gpu_scores_alike_on_a_cpu(method, pooling, phantom_sets, tmp_path):
    run_config("train", **TINY | GPU, **phantom_sets, method=method, pooling=pooling, output_dir=tmp_path / "run")
    assert_both_devices_score_alike(tmp_path / "run/model.pt", phantom_sets["dataset_dir"], tmp_path)


@pytest.mark.parametrize("method", ["screened", "cdrs"])
def test_a_run_on_a_gpu_is_repeated_to_the_last_digit(method, phantom_sets, tmp_path):
    flags = TINY | GPU | phantom_sets | {"method": method, "pooling": "lstm", "report": False}
    for name in "ab":
        run_config("train", **flags, output_dir=tmp_path / name)
    torch.testing.assert_close(*(torch.load(tmp_path / name / "model.pt") for name in "ab"), rtol=0, atol=0)


def test_pretraining_then_episodes(phantom_sets, tmp_path):
    scans, encoder = phantom_sets["dataset_dir"], tmp_path / "pretrained"
    write_phantom_scans(tmp_path / "unlabelled", patients_per_class=4, seed=5)
    run_config("pretrain", **TINY_PRETRAINING | GPU, dataset_dir=tmp_path / "unlabelled", output_dir=encoder)
    run_config(
        "fewshot", **TINY_FEW_SHOT | GPU, dataset_dir=scans, encoder=encoder / "model.pt", output_dir=tmp_path / "run"
    )
    assert_both_devices_score_alike(tmp_path / "run/model.pt", scans, tmp_path)
