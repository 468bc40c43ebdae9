import errno
import os
import shutil

import pytest
import torch

from custom.engines.pooled_trainer import PooledTrainer
from custom.errors import InputError
from tests.support import TINY, killed_and_resumed, run_config, runs_in


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights_in_the_same_mlflow_run(phantom_sets, tmp_path):
    whole, broken = killed_and_resumed("train", tmp_path, **{**TINY, **phantom_sets, "epochs": 6, "method": "cdrs"})
    torch.testing.assert_close(torch.load(broken / "model.pt"), torch.load(whole / "model.pt"), rtol=0, atol=0)
    assert (broken / "source_weights.csv").read_bytes() == (whole / "source_weights.csv").read_bytes()
    curves = []
    for client, (run,) in map(runs_in, (whole, broken)):
        assert run.info.status == "FINISHED"
        history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
        curves.append({name: [(point.step, point.value) for point in points] for name, points in history.items()})
    assert curves[0] == curves[1] and len(curves[0]["loss/validation"]) == 6
    assert [step for step, _ in curves[0]["convergence"]] == [4, 5, 6]


def test_an_interrupted_run_keeps_its_screened_weights_and_ends_with_the_same_model(
    phantom_sets, tmp_path, monkeypatch
):
    run_config("train", **TINY, **phantom_sets, output_dir=tmp_path / "whole")
    step = PooledTrainer.step

    def step_in_the_first_epoch(trainer, batches):
        if trainer.state.epoch > 1:
            raise OSError("interrupted")
        return step(trainer, batches)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
        patch.setattr(PooledTrainer, "step", step_in_the_first_epoch)
        run_config("train", **TINY, **phantom_sets, output_dir=tmp_path / "broken")
    monkeypatch.setattr("custom.handlers.screening.looks_of", None)  # screening again would fail
    run_config("train", **TINY, **phantom_sets, output_dir=tmp_path / "broken")
    torch.testing.assert_close(
        *(torch.load(tmp_path / run / "model.pt") for run in ("whole", "broken")), rtol=0, atol=0
    )


def test_divergence_leaves_the_earlier_model(tiny_run, phantom_sets, tmp_path):
    shutil.copy(tiny_run / "model.pt", tmp_path)
    with pytest.raises(InputError, match="diverged"):
        run_config("train", **TINY, **phantom_sets, learning_rate=1e20, output_dir=tmp_path)
    assert (tmp_path / "model.pt").read_bytes() == (tiny_run / "model.pt").read_bytes()
    assert runs_in(tmp_path)[1][0].info.status == "FAILED"


def test_a_full_disk_leaves_the_earlier_model_and_a_rerun_finishes(tiny_run, phantom_sets, tmp_path, monkeypatch):
    shutil.copy(tiny_run / "model.pt", tmp_path)
    flags, earlier = {**TINY, **phantom_sets, "seed": 1, "output_dir": tmp_path}, (tiny_run / "model.pt").read_bytes()

    def fail_on_the_final_model(descriptor):
        if any(tmp_path.glob(".model.pt.*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_on_the_final_model)
        with pytest.raises(OSError, match=r"model\.pt: No space left"):
            run_config("train", **flags)
    assert (tmp_path / "model.pt").read_bytes() == earlier and not any(tmp_path.glob(".model.pt.*"))
    run_config("train", **flags)
    assert (tmp_path / "model.pt").read_bytes() != earlier
    assert earlier in [file.read_bytes() for file in tmp_path.glob("earlier/*/model.pt")]
    assert [run.info.status for run in runs_in(tmp_path)[1]] == ["FINISHED"]
