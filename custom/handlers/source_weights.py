"""Show the source weights in MLflow, epoch by epoch. An example is known there only by its row number."""

from collections.abc import Sequence

import numpy as np
from ignite.engine import Engine, Events
from matplotlib.figure import Figure

from custom.data.batches import CachedCases
from custom.engines.weighting import LearnedWeights
from custom.evaluation.plots import plain, weights_figure
from custom.files import csv_bytes
from custom.handlers.tracking import Tracker


class SourceWeightLog:
    """Goes before the tracker in the list of handlers, since it adds metrics. Unchanged weights are drawn once."""

    def __init__(self, weights: LearnedWeights, source: CachedCases, classes: Sequence[str], tracker: Tracker) -> None:
        self.weights, self.source, self.classes, self.tracker = weights, source, classes, tracker
        self.labels, self.drawn = source.labels.numpy(), np.empty(0)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self)

    def __call__(self, engine: Engine) -> None:
        values = self.weights.values.cpu().numpy()
        figures = {"mean": values.mean(), "sd": values.std()}
        figures |= {f"percentile_{rank}": np.percentile(values, rank) for rank in (5, 50, 95)}
        shares = np.bincount(self.labels, values) / max(values.sum(), 1e-12)
        figures |= {
            f"share_of_{name.replace('/', '_')}": share for name, share in zip(self.classes, shares, strict=True)
        }
        engine.state.metrics |= {f"source_weights/{name}": float(value) for name, value in figures.items()}

        if np.array_equal(values, self.drawn):
            return
        self.drawn = values.copy()
        client, run_id, epoch = self.tracker.client, self.tracker.run_id, f"epoch_{engine.state.epoch:03d}"
        rows = [(row + 1, self.classes[label], float(values[row])) for row, label in enumerate(self.labels)]
        table = csv_bytes([("row", "label", "weight"), *rows]).decode()
        client.log_text(run_id, table, f"source_weights/table/{epoch}.csv")
        client.log_figure(run_id, self._histogram(values), f"source_weights/distribution/{epoch}.png")
        if self.tracker.takes_images:
            client.log_figure(
                run_id, weights_figure(self.source, values), f"source_weights/lowest_and_highest/{epoch}.png"
            )

    def _histogram(self, values: np.ndarray) -> Figure:
        figure = Figure(figsize=(6, 3.5))
        axes = figure.add_axes((0.12, 0.15, 0.85, 0.8), xlabel="source weight", ylabel="examples")
        for label, name in enumerate(self.classes):
            axes.hist(values[self.labels == label], bins=40, range=(0, 1), histtype="step", label=plain(name))
        axes.legend()
        return figure
