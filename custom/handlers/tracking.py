"""Log a run to MLflow. Nothing here is ever given a path or a tag from the user's data."""

import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ignite.engine import Engine, Events
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from custom.errors import InputError
from custom.files import write_bytes

logger = logging.getLogger(__name__)
logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)


class Tracker:
    """
    Args:
        folder: holds the SQLite store, unless MLFLOW_TRACKING_URI names another.
        run_id_file: remembers the MLflow run, so that a resumed run continues it.
        remote_images: allow images to go to a store that is not on this machine's disk.
        parent: the MLflow run that this one is nested in.
    """

    def __init__(
        self,
        folder: Path,
        run_id_file: Path,
        experiment: str,
        settings: Mapping[str, Any],
        remote_images: bool,
        parent: str | None = None,
    ) -> None:
        elsewhere = os.environ.get("MLFLOW_TRACKING_URI")
        folder = Path(folder).resolve()
        if not elsewhere:
            folder.mkdir(parents=True, exist_ok=True)
        self.uri = elsewhere or f"sqlite:///{folder / 'mlflow.db'}"
        try:
            self.client = MlflowClient(self.uri)
            if not run_id_file.exists():
                artifacts = (folder / "artifacts").as_uri() if self.uri.startswith("sqlite:") else None
                write_bytes(run_id_file, self._create_run(experiment, artifacts, settings).encode())
            self.run_id = run_id_file.read_text()
            if parent is not None:
                self.client.set_tag(self.run_id, "mlflow.parentRunId", parent)
            self.client.update_run(self.run_id, status="RUNNING")
            run = self.client.get_run(self.run_id)
        except MlflowException as error:
            raise InputError(
                f"MLflow's store cannot be used ({error.error_code}). Check MLFLOW_TRACKING_URI."
            ) from error
        self.logged_epochs = run.data.metrics.get("epoch", 0)
        on_disk = self.uri.startswith("sqlite:") and urlsplit(run.info.artifact_uri).scheme in ("", "file")
        self.takes_images = on_disk or remote_images
        logger.info("%s", self.how_to_open())

    def how_to_open(self) -> str:
        if not self.uri.startswith("sqlite:"):
            return f"MLflow run {self.run_id} is in the store that MLFLOW_TRACKING_URI names."
        command = shlex.join([sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", self.uri])
        return f"To open MLflow: MLFLOW_DISABLE_TELEMETRY=true {command}"

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch)

    def log_metrics(self, metrics: Mapping[str, float | None], step: int) -> None:
        now = int(time.time() * 1000)
        batch = [
            Metric(re.sub(r"[^\w\- /]", "_", name), value, now, step)
            for name, value in metrics.items()
            if value is not None
        ]
        self.client.log_batch(self.run_id, metrics=batch)

    def history(self) -> dict[str, list[tuple[int, float]]]:
        """Each metric's (step, value) points, those from before a resume included."""
        names = self.client.get_run(self.run_id).data.metrics
        points = {name: self.client.get_metric_history(self.run_id, name) for name in names}
        return {name: sorted((point.step, point.value) for point in some) for name, some in points.items()}

    def end(self, status: str) -> None:
        self.client.set_terminated(self.run_id, status)

    def _log_epoch(self, engine: Engine) -> None:
        if engine.state.epoch > self.logged_epochs:  # a kill between logging and saving repeats an epoch
            self.log_metrics({**engine.state.metrics, "epoch": engine.state.epoch}, engine.state.epoch)

    def _create_run(self, experiment: str, artifacts: str | None, settings: Mapping[str, Any]) -> str:
        known = self.client.get_experiment_by_name(experiment)
        experiment_id = known.experiment_id if known else self.client.create_experiment(experiment, artifacts)
        name = f"{settings['method']}-{settings['preset']}-seed{settings['seed']}-{time.strftime('%Y%m%d-%H%M%S')}"
        run_id = self.client.create_run(experiment_id, run_name=name).info.run_id
        self.client.log_batch(run_id, params=[Param(key, str(value)) for key, value in settings.items()])
        return run_id
