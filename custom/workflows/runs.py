"""The identity of a run that learns, and its end."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from custom.files import digest, write_json
from custom.handlers.tracking import Tracker
from custom.workflows.folders import TrainingFolders
from custom.workflows.settings import RunSettings

logger = logging.getLogger(__name__)


def fingerprint(settings: RunSettings, data: Any, networks: Sequence[Any], parts: Sequence[Any] = ()) -> str:
    """Runs that agree in settings, data, starting weights and configured `parts` continue one another."""
    start = hashlib.sha1()
    for network in filter(None, networks):
        for value in network.encoder.state_dict().values():
            start.update(value.cpu().numpy().tobytes())
    described = [repr(part) for part in (*networks, *parts)]
    return digest(settings.model_dump(), data.fingerprint, start.hexdigest(), described)


@dataclass
class Run:
    settings: RunSettings
    folders: TrainingFolders
    workspace: Path
    tracker: Tracker
    phantom: bool

    def complete(self, work: Callable[[], str]) -> Path:
        """`work` leaves its results in the workspace and sums them up. Publish them, and return the model's path."""
        try:
            write_json(self.workspace / "settings.json", self.settings.model_dump())
            summary = work()
            model = self.folders.publish(self.workspace, self.phantom)
        except BaseException as error:
            self.folders.lock.release()
            self.tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise
        self.tracker.end("FINISHED")
        self.folders.release(self.workspace)
        logger.info("%s%s", "Phantom results. " * self.phantom, summary)
        logger.info("Model: %s\nResults, which may hold patient data: %s", model, self.folders.output)
        logger.info("%s", self.tracker.how_to_open())
        return model
