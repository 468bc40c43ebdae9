import os
import shutil

import pytest

from custom.data.phantom_sets import write_phantom_scans, write_phantom_source
from custom.paths import BUNDLE_NAME
from tests.support import REAL_CT, TINY, TINY_PRETRAINING, console, run_config, without_doubts


@pytest.fixture(autouse=True, scope="session")
def local_mlflow_store():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(scope="session")
def phantom_sets(tmp_path_factory):
    """The flags that name a small target set and a small source set."""
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantom_scans(folder / "target", patients_per_class=6, seed=0)
    write_phantom_source(folder / "source", count=20, seed=1)
    return {"dataset_dir": folder / "target", "source_dir": folder / "source"}


@pytest.fixture(scope="session")
def tiny_run(phantom_sets, tmp_path_factory):
    output = tmp_path_factory.mktemp("tiny_run")
    run_config("train", **TINY, **phantom_sets, method="cdrs", output_dir=output)
    return output


@pytest.fixture(scope="session")
def trusting_model(tiny_run, tmp_path_factory):
    """With thresholds that pass everything, so that a status shows the checks of the input alone."""
    return without_doubts(tiny_run / "model.pt", tmp_path_factory.mktemp("trusting") / "model.pt")


@pytest.fixture(scope="session")
def exported(tiny_run, tmp_path_factory):
    """Its calibration moves every probability, and sends nothing to review."""
    folder = tmp_path_factory.mktemp("exported")
    run = shutil.copytree(tiny_run, folder / "run")
    without_doubts(run / "model.pt", run / "model.pt", normal=1, sharpness=3.0, normal_sharpness=0.5, normal_shift=-0.7)
    done = console("export", run, folder / "out", "--data", "Phantoms, <b>all</b>.", env=os.environ | {"HOME": folder})
    assert done.returncode == 0, done.stderr
    return folder / "out" / BUNDLE_NAME


@pytest.fixture(scope="session")
def pretraining(tmp_path_factory):
    """The parsed config of a finished run, on other phantoms than `phantom_sets`."""
    folder = tmp_path_factory.mktemp("pretraining")
    write_phantom_scans(folder / "unlabelled", patients_per_class=4, seed=5)
    return run_config("pretrain", **TINY_PRETRAINING, dataset_dir=folder / "unlabelled", bundle_root=folder)


@pytest.fixture(scope="session")
def tiny_encoder(pretraining):
    return pretraining.get_parsed_content("folders").output / "model.pt"


@pytest.fixture(scope="session")
def real_model(tmp_path_factory):
    """Trained on real CT, but so briefly that its probabilities are not saturated."""
    output = tmp_path_factory.mktemp("real_model")
    flags = {"preset": "small", "epochs": 1, "frozen_stages": 4, "batch_size": 32, "device": "cpu"}
    run_config("train", **flags, dataset_dir=REAL_CT / "cc-ccii-128", output_dir=output)
    return without_doubts(output / "model.pt", output / "trusting.pt")
