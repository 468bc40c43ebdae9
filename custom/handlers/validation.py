"""Score held-out patients after each epoch."""

import numpy as np
from ignite.engine import Engine, Events
from torch import Tensor

from custom.engines.scorer import ScanScorer
from custom.errors import InputError
from custom.evaluation.metrics import balanced_loss, headline_metrics


class Validation:
    """Adds `loss/<split>` and `<split>/<metric>` to the trainer's metrics."""

    def __init__(self, scorer: ScanScorer, labels: Tensor, split: str) -> None:
        self.scorer, self.truth, self.split = scorer, labels.numpy(), split

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Engine) -> None:
        predictions = self.scorer.predict()
        if not all(row.probabilities for row in predictions):
            raise InputError("Training diverged: outputs are not finite. No saved model was changed.")
        probabilities = np.array([row.probabilities for row in predictions])
        engine.state.metrics[f"loss/{self.split}"] = balanced_loss(self.truth, probabilities)
        for name, value in headline_metrics(self.truth, probabilities).items():
            engine.state.metrics[f"{self.split}/{name}"] = value
