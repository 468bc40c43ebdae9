"""Helpers shared by the tests."""

import csv
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from monai.bundle import ConfigWorkflow

from custom.data.discovery import find_scans
from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Rejected
from custom.errors import InputError
from custom.evaluation.familiarity import TypicalFeatures
from custom.networks import ScanClassifier
from custom.networks.model_file import ModelFile, save_model

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "bundle"
CONSOLE = Path(sys.executable).with_name("pneumonia-ct")
REAL_CT = Path(os.environ.get("REAL_CT", ROOT.parent / "shared" / "data"))
needs_real_ct = pytest.mark.skipif(not REAL_CT.is_dir(), reason="no real CT here; set REAL_CT to its folder")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
COVID_CT_MAP = {"COVID": "NCP", "NonCOVID": ["CP", "Normal"]}
RUN_IDS = {"train": "training", "evaluate": "evaluating", "inference": "inference"}
RUN_IDS |= {"pretrain": "training", "fewshot": "training"}
TINY = {
    "preset": "phantom",
    "backbone": "test_resnet",
    "source_backbone": "test_resnet",
    "pretrained": False,
    "frozen_stages": 0,
    "epochs": 2,
    "slices": 4,
    "device": "cpu",
}
TINY_ENCODER = {name: TINY[name] for name in ("preset", "backbone", "pretrained", "frozen_stages", "slices", "device")}
TINY_PRETRAINING = {**TINY_ENCODER, "epochs": 1, "batch_size": 16, "norm_group_size": 8}
TINY_FEW_SHOT = {**TINY_ENCODER, "folds": 3, "episodes": 2, "draws": 2}


def command(config, **flags):
    start = [sys.executable, "-m", "monai.bundle", "run", RUN_IDS[config], "--config_file", f"configs/{config}.json"]
    return start + [part for name, value in flags.items() for part in (f"--{name}", str(value))]


def run_command(config, cwd=BUNDLE, **flags):
    return subprocess.run(command(config, **flags), cwd=cwd, capture_output=True, text=True)


def killed_and_resumed(config, folder, **flags):
    """The output folders of an unbroken run, and of one that was killed after its first checkpoint and run again."""
    whole, broken = folder / "whole", folder / "broken"
    run_config(config, **flags, output_dir=whole)
    with subprocess.Popen(command(config, **flags, output_dir=broken), cwd=BUNDLE) as process:
        while not any(broken.glob("unfinished/*/resume.pt")) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.1)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (broken / "model.pt").exists()
    assert "Resuming after epoch" in run_command(config, **flags, output_dir=broken).stdout
    return whole, broken


def runs_in(output):
    client = MlflowClient(f"sqlite:///{output}/mlflow/mlflow.db")
    return client, client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def workflow(config, **flags):
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in flags.items()}
    return ConfigWorkflow(str(BUNDLE / "configs" / f"{config}.json"), logging_file=False, **flags)


def run_config(config, **flags):
    """The same config as the command runs, without the start-up time. Errors come out unwrapped."""
    job = workflow(config, **flags)
    try:
        job.initialize()
        job.run()
    except RuntimeError as error:
        cause = error
        while cause is not None and not isinstance(cause, InputError | OSError):
            cause = cause.__cause__
        raise cause or error from None
    return job.parser


def console(*arguments, **options):
    return subprocess.run([CONSOLE, *map(str, arguments)], capture_output=True, text=True, **options)


def without_doubts(source, target, **calibration):
    model = ModelFile(source)
    network = ScanClassifier.from_settings(model.card.network)
    typical = TypicalFeatures.fit(np.eye(2, network.encoder.width)).as_text()
    model.card.calibration = {"least_confidence": 0, "least_normal_confidence": 0}
    model.card.calibration |= {"typical": typical, "most_distance": 1e30} | calibration
    save_model(target, model.load_into(network), model.card)
    return target


def logits_of(network, *scans):
    """Each scan is [S, 1, H, W] in [0, 1]."""
    return network.head(network.encoder(torch.cat(scans)), torch.tensor([len(scan) for scan in scans]))


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def probabilities_of(row):
    return [float(value) for column, value in row.items() if column.startswith("p_")]


def outcomes(folder, slices=8, whole=False):
    """Each scan's (status, reason) before any model sees it; with `whole`, its `Prepared`."""
    found = []
    for scan in find_scans(folder):
        try:
            prepared = ScanPreprocessing(64, slices)(scan, expect="volumes")
            found.append(prepared if whole else ("review" if prepared.doubts else "ok", "; ".join(prepared.doubts)))
        except Rejected as rejection:
            found.append((rejection.status, str(rejection)))
    return found
