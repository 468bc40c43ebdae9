"""The figures of the reports."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

FEW_SHOT_METRICS = {"accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "auc": "AUC"}


def plain(text: str) -> str:
    """matplotlib would read dollar signs as mathematics."""
    return text.replace("$", r"\$")


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def shots_figure(by_shots: dict[str, dict[str, Any]]) -> Figure:
    figure, shots = Figure(figsize=(12, 3), layout="constrained"), [int(count) for count in by_shots]
    for axes, (name, title) in zip(figure.subplots(1, 4, sharey=True), FEW_SHOT_METRICS.items(), strict=True):
        low, high = np.transpose([metrics["intervals"][name] or [np.nan] * 2 for metrics in by_shots.values()])
        axes.vlines(shots, low, high, alpha=0.35, linewidth=5)
        axes.plot(shots, [metrics[name] for metrics in by_shots.values()], marker="o")
        axes.set(title=title, xlabel="shots", xticks=shots)
        axes.grid(axis="y", alpha=0.3)
    return figure


def feature_maps_figure(slices: np.ndarray, labels: Sequence[str], maps: dict[str, np.ndarray]) -> Figure:
    """A column for each of `slices` [N, H, W]; below it, a row for each named set of heat maps [N, h, w]."""
    figure = Figure(figsize=(1.5 * len(slices) + 0.3, 1.5 * (len(maps) + 1) + 0.3), layout="constrained")
    grid = figure.subplots(len(maps) + 1, len(slices), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for row, (title, heat) in zip(grid, [("Slice", None), *maps.items()], strict=True):
        row[0].set_ylabel(title)
        for column, axes in enumerate(row):
            extent = axes.imshow(slices[column], cmap="gray", vmin=0, vmax=255).get_extent()
            if heat is None:
                axes.set_title(plain(labels[column]), size=10)
            else:
                axes.imshow(heat[column], cmap="inferno", alpha=0.5, extent=extent, interpolation="bicubic")
    return figure
