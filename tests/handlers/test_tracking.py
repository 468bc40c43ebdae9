import os
import shutil
import socket
import subprocess
import sys
import time

import pydicom
import pytest
from mlflow import MlflowClient

from tests.support import TINY, read_rows, run_command, run_config

NAME = "Zebediah"


def only_run(client):
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return run


def test_mlflow_has_the_settings_the_losses_and_the_weights(tiny_run):
    client = MlflowClient(f"sqlite:///{tiny_run}/mlflow/mlflow.db")
    run = only_run(client)
    assert (run.data.params["method"], run.data.params["transfer_weight"]) == ("cdrs", "0.1")
    losses = [f"loss/{name}" for name in ("source", "target", "validation", "transfer")]
    for name in (*losses, "validation/macro_f1", "source_weights/share_of_covid", "same_class_neighbours"):
        assert [point.step for point in client.get_metric_history(run.info.run_id, name)] == [1, 2]
    assert len(client.get_metric_history(run.info.run_id, "test/macro_f1")) == 1
    for kind in ("table", "distribution", "lowest_and_highest"):
        assert len(client.list_artifacts(run.info.run_id, f"source_weights/{kind}")) == 2
    logged = read_rows(next(tiny_run.glob("mlflow/**/table/epoch_002.csv")))
    local = read_rows(tiny_run / "source_weights.csv")
    for row in logged:
        assert float(row["weight"]) == pytest.approx(float(local[int(row["row"]) - 1]["weight"]), abs=1e-6)


def test_a_name_in_tags_and_folders_reaches_neither_mlflow_nor_the_model(phantom_sets, tmp_path):
    data = shutil.copytree(phantom_sets["dataset_dir"], tmp_path / f"{NAME} scans")
    for file in data.rglob("*.dcm"):
        dataset = pydicom.dcmread(file)
        dataset.PatientName = dataset.PatientID = dataset.SeriesDescription = dataset.StudyDescription = NAME
        dataset.save_as(file)
    for patient in list(data.glob("*/*")):
        patient.rename(patient.with_name(f"{NAME} {patient.name}"))
    output = tmp_path / "out"
    done = run_command("train", **TINY, dataset_dir=data, source_dir=data, output_dir=output)
    assert done.returncode == 0, done.stderr
    assert NAME in (output / "source_weights.csv").read_text()
    stored = [file for file in (output / "mlflow").rglob("*") if file.is_file()]
    assert {file.suffix for file in stored} == {".db", ".csv", ".png", ".json"}
    for file in [*stored, output / "model.pt"]:
        assert NAME.lower().encode() not in (file.read_bytes() + bytes(file)).lower()
    assert f"mlflow ui --backend-store-uri sqlite:///{output}/mlflow/mlflow.db" in done.stdout


def test_telemetry_is_off_even_when_mlflow_was_imported_first():
    probe = "from mlflow.telemetry.utils import is_telemetry_disabled as off; a = off(); import custom; print(a, off())"
    done = subprocess.run([sys.executable, "-c", probe], env={"PATH": os.defpath}, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True"], done.stderr


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--backend-store-uri", "sqlite:///a.db"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    start = [sys.executable, "-m", "mlflow", "server", *arguments]
    with subprocess.Popen(start, cwd=folder, env=environment, start_new_session=True) as process:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
        os.killpg(process.pid, 9)


@pytest.mark.parametrize("requested", [False, True])
def test_a_remote_store_gets_images_only_on_request(server, requested, phantom_sets, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    flags = {**TINY, **phantom_sets, "epochs": 1, "remote_images": requested, "method": "pooled"}
    run_id = run_config("train", **flags, output_dir=tmp_path).get_parsed_content("tracker").run_id
    sent = {item.path.split("/")[1] for item in MlflowClient(server).list_artifacts(run_id, "source_weights")}
    assert sent == {"table", "distribution", *["lowest_and_highest"] * requested}
    assert not (tmp_path / "mlflow").exists()
