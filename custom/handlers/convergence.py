"""The paper's stopping rule."""

import math
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

LOSSES = ("loss/source", "loss/target", "loss/validation")


class Convergence:
    """Stop once each loss's standard deviation over the last `window` epochs is under `tolerance` of its mean.

    The largest of those ratios is the metric `convergence`. A plateau where nothing has been learned would
    pass too, so the target loss must also be below half of what guessing gives.
    """

    def __init__(self, classes: int, tolerance: float = 0.05, window: int = 4) -> None:
        self.guessing, self.tolerance, self.window = math.log(classes), tolerance, window
        self.recent: list[list[float]] = []

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Engine) -> None:
        metrics = engine.state.metrics
        self.recent = [*self.recent, [metrics[name] for name in LOSSES if name in metrics]][-self.window :]
        if len(self.recent) == self.window:
            ratios = np.std(self.recent, axis=0) / np.mean(self.recent, axis=0).clip(1e-12)
            metrics["convergence"] = float(ratios.max())
            if metrics["convergence"] < self.tolerance and metrics["loss/target"] < self.guessing / 2:
                engine.terminate()

    def state_dict(self) -> dict[str, Any]:
        return {"recent": self.recent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.recent = state["recent"]
