import errno
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from mlflow import MlflowClient

from custom.errors import InputError
from tests.support import BUNDLE, TINY, command, run_command, run_config


def runs_in(output):
    client = MlflowClient(f"sqlite:///{output}/mlflow/mlflow.db")
    return client, client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def test_a_killed_run_resumes_to_the_same_weights_in_the_same_mlflow_run(phantom_sets, tmp_path):
    flags, whole, broken = (
        {**TINY, **phantom_sets, "epochs": 6},
        tmp_path / "whole",
        tmp_path / "broken",
    )
    assert run_command("train", **flags, output_dir=whole).returncode == 0
    with subprocess.Popen(command("train", **flags, output_dir=broken), cwd=BUNDLE) as process:
        while not any(broken.glob("unfinished/*/resume.pt")) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.3)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (broken / "model.pt").exists()
    assert "Resuming after epoch" in run_command("train", **flags, output_dir=broken).stdout

    torch.testing.assert_close(torch.load(broken / "model.pt"), torch.load(whole / "model.pt"), rtol=0, atol=0)
    assert (broken / "source_weights.csv").read_bytes() == (whole / "source_weights.csv").read_bytes()
    curves = []
    for client, (run,) in map(runs_in, (whole, broken)):
        assert run.info.status == "FINISHED"
        history = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
        curves.append({name: [(point.step, point.value) for point in points] for name, points in history.items()})
    assert curves[0] == curves[1] and len(curves[0]["loss/validation"]) == 6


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
