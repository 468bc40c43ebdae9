"""Two gloo processes, started by torchrun, beside one process with the same batches."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from custom.errors import InputError
from tests.support import BUNDLE, TINY, TINY_PRETRAINING, command, read_rows, run_config, runs_in

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc_per_node=2",
    "--standalone",
    "--local_addr=127.0.0.1",
]
PRECISE = {"mixed_precision": False}


def in_two_processes(config, **flags):
    words = command(config, **flags)[1:]
    if "train" in config:
        words[words.index("--config_file") + 1] = str([f"configs/{config}.json", "configs/multi_gpu_train.json"])
    return subprocess.Popen(TORCHRUN + words, cwd=BUNDLE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0, text
    return text


def assert_same_rows(first, second, tolerance):
    def numbers(row):
        return {name: float(cell) if cell and name.startswith(("p_", "weight")) else cell for name, cell in row.items()}

    assert read_rows(first)
    for one, other in zip(read_rows(first), read_rows(second), strict=True):
        assert numbers(one) == pytest.approx(numbers(other), abs=tolerance)


def assert_same_weights(first, second):
    one, other = ({**torch.load(folder / "model.pt"), "card": torch.zeros(1)} for folder in (first, second))
    torch.testing.assert_close(one, other, rtol=0.01, atol=2e-3)  # Adam magnifies the rounding of tiny gradients


@pytest.mark.slow
def test_three_level_training_that_is_stopped_and_resumed_ends_as_one_process_does(phantom_sets, tmp_path):
    flags = TINY | PRECISE | phantom_sets | {"method": "cdrs", "epochs": 3, "chunk_size": 16}
    one, two = tmp_path / "one", tmp_path / "two"
    run_config("train", **flags, output_dir=one)
    with in_two_processes("train", **flags, output_dir=two) as process:
        while not any(two.glob("unfinished/*/resume.pt")) and process.poll() is None:
            time.sleep(0.02)
        os.kill(process.pid, signal.SIGTERM)
        process.communicate()
    assert not (two / "model.pt").exists()
    text = output_of(in_two_processes("train", **flags, output_dir=two))
    assert text.count("Resuming after epoch") == text.count("Test split") == 1
    assert_same_weights(one, two)
    for table in ("source_weights.csv", "predictions.csv"):
        assert_same_rows(one / table, two / table, 0.02)
    assert len({row["weight"] for row in read_rows(two / "source_weights.csv")}) > 10
    assert [run.info.status for run in runs_in(two)[1]] == ["FINISHED"]


@pytest.mark.slow
def test_the_default_method_with_frozen_statistics_ends_as_one_process_does(phantom_sets, tmp_path):
    flags = TINY | PRECISE | phantom_sets | {"batch_norm": "frozen", "learning_rate": 1e-4, "report": False}
    run_config("train", **flags, output_dir=tmp_path / "one")
    output_of(in_two_processes("train", **flags, output_dir=tmp_path / "two"))
    for table in ("source_weights.csv", "predictions.csv"):
        assert_same_rows(tmp_path / "one" / table, tmp_path / "two" / table, 1e-3)


@pytest.mark.slow
def test_pretraining_ends_as_one_process_does(phantom_sets, tmp_path):
    flags = TINY_PRETRAINING | PRECISE | {"dataset_dir": phantom_sets["dataset_dir"], "learning_rate": 1e-3}
    run_config("pretrain", **flags, output_dir=tmp_path / "one")
    output_of(in_two_processes("pretrain", **flags, output_dir=tmp_path / "two"))
    assert_same_weights(tmp_path / "one", tmp_path / "two")


@pytest.mark.slow
def test_inference_gives_the_rows_of_one_process(phantom_sets, trusting_model, tmp_path):
    shutil.copytree(phantom_sets["dataset_dir"], tmp_path / "scans")
    (tmp_path / "scans/cut.nii.gz").write_bytes(next(tmp_path.glob("scans/*/*.nii.gz")).read_bytes()[:5000])
    flags = PRECISE | {"dataset_dir": tmp_path / "scans", "checkpoint": trusting_model}
    run_config("inference", **flags, output_dir=tmp_path / "one")
    text = output_of(in_two_processes("inference", **flags, output_dir=tmp_path / "two"))
    assert text.count("18 ok, 0 review, 0 skipped, 1 failed") == 1
    assert_same_rows(tmp_path / "one/predictions.csv", tmp_path / "two/predictions.csv", 1e-5)


def test_the_overlay_without_torchrun_is_refused(tmp_path):
    with pytest.raises(InputError, match="is for torchrun"):
        run_config("train", **{"processes#required": True}, output_dir=tmp_path)
