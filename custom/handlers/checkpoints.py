"""Keep the best model, and what a killed run needs to go on."""

import logging
import math
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Engine, Events
from torch import nn

from custom import processes
from custom.errors import InputError
from custom.networks.model_file import ModelCard, save_model, write_tensors

logger = logging.getLogger(__name__)
RESUME_FORMAT_VERSION = 1


class BestModel:
    """Saves the network whenever its validation loss is the lowest yet, and after each epoch if there is none.

    On few scans, F1 would pick a lucky epoch.
    """

    def __init__(self, path: Path, network: nn.Module, card: ModelCard) -> None:
        self.path, self.network, self.card = path, network, card
        self.loss, self.epoch = math.inf, 0

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Engine) -> None:
        if (loss := engine.state.metrics.get("loss/validation", math.inf)) <= self.loss:
            save_model(self.path, self.network, self.card)
            self.loss, self.epoch = loss, engine.state.epoch

    def state_dict(self) -> dict[str, Any]:
        return {"loss": self.loss, "epoch": self.epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss, self.epoch = state["loss"], state["epoch"]


class Resume:
    """Saves an engine's `resumable_parts` after each epoch, and restores them as it is attached.

    Args:
        handlers: those with a state of their own. They come before this one in the list of handlers.
    """

    def __init__(self, path: Path, handlers: dict[str, Any] | None = None) -> None:
        self.path, self.handlers = path, {name: one for name, one in (handlers or {}).items() if one is not None}
        self.finished = False

    def attach(self, engine: Any) -> None:
        self.parts = {**engine.resumable_parts(), **self.handlers}
        if self.path.exists():
            self._restore(engine)
        if processes.leads():
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def finish(self, engine: Engine) -> None:
        """Run the epochs that are left. What follows them is the leader's work alone."""
        if not self.finished:
            engine.run()
        processes.leave()

    def _save(self, engine: Any) -> None:
        state = {
            "format_version": RESUME_FORMAT_VERSION,
            "epoch": engine.state.epoch,
            "metrics": engine.state.metrics,
            "finished": engine.should_terminate or engine.state.epoch == engine.state.max_epochs,
            "parts": {name: part.state_dict() for name, part in self.parts.items()},
        }
        write_tensors(self.path, state)

    def _restore(self, engine: Any) -> None:
        try:
            state = torch.load(self.path, map_location="cpu", weights_only=True)
            for name, part in self.parts.items():
                part.load_state_dict(state["parts"][name])
        except Exception as error:
            raise InputError(f"{self.path} cannot be resumed. Delete its folder to start again.") from error
        engine.state.epoch, engine.state.iteration = state["epoch"], state["epoch"] * engine.state.epoch_length
        engine.state.metrics, self.finished = state["metrics"], state["finished"]
        logger.info("Resuming after epoch %d.", state["epoch"])
