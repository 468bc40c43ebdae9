"""The figures of the reports."""

import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from custom.data.batches import CachedCases
from custom.evaluation.metrics import confidence_bins

SHEET_COLUMNS = 8
CURVES = {
    "Losses": "loss/.*",
    "Macro-F1 on held-out patients": "(validation|calibration)/macro_f1",
    "Stopping statistic": "convergence",
    "Same-class neighbours": "same_class_neighbours",
}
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


def curves_figure(history: dict[str, list[tuple[int, float]]], best_epoch: int) -> Figure:
    """`history`: each metric's (epoch, value) points."""
    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = {
        title: names
        for title, pattern in CURVES.items()
        if (names := sorted(name for name in history if re.fullmatch(pattern, name)))
    }
    grid = figure.subplots(1, len(panels), sharex=True, squeeze=False)[0]
    for axes, (title, names) in zip(grid, panels.items(), strict=True):
        for name in names:
            axes.plot(*zip(*history[name], strict=True), marker=".", label=name.removeprefix("loss/"))
        axes.axvline(best_epoch, color="grey", linestyle=":")
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.locator_params("x", integer=True)
    figure.axes[0].legend()
    return figure


def trust_figure(truth: np.ndarray, probabilities: np.ndarray, classes: Sequence[str], review: dict) -> Figure:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    roc, reliability, risk = figure.subplots(1, 3)
    for label in np.unique(truth) if len(set(truth)) > 1 else ():
        roc.plot(*roc_curve(truth == label, probabilities[:, label])[:2], label=f" {plain(classes[label])}")
        roc.legend(loc="lower right")
    roc.set(title="ROC, each class against the rest", xlabel="1 - specificity", ylabel="sensitivity")

    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == truth
    bins = confidence_bins(confidence)
    for members in (bins == one for one in np.unique(bins)):
        point = confidence[members].mean(), right[members].mean()
        reliability.scatter(*point, s=20 + 200 * members.mean(), color="C0")
        reliability.annotate(str(members.sum()), point, xytext=(0, -17), textcoords="offset points", ha="center")
    reliability.set(title="Reliability, with counts of scans", xlabel="stated probability", ylabel="share right")
    for axes in (roc, reliability):
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    reliability.set_ylim(-0.12, 1.05)

    kept = np.arange(1, len(truth) + 1)
    risk.plot(1 - kept / len(truth), (~right)[np.argsort(-confidence)].cumsum() / kept, label="least sure first")
    if review["error_among_ok"] is not None:
        risk.plot(review["share"], review["error_among_ok"], "o", label="this model's rules", clip_on=False)
    risk.set(title="Error against review", xlabel="share sent to review", ylabel="error among the rest", ylim=(0, None))
    risk.legend()
    return figure


def weights_figure(source: CachedCases, weights: np.ndarray, ends: Sequence[str] = ("Lowest", "Highest")) -> Figure:
    """The source examples at those `ends` of the weights, each known only by its row number."""
    figure, order = Figure(figsize=(1.6 * SHEET_COLUMNS, 2.3 * len(ends))), weights.argsort(kind="stable")
    for end, strip in zip(ends, figure.subfigures(len(ends), 1, squeeze=False)[:, 0], strict=True):
        strip.text(0.005, 0.9, f"{end} weights", weight="bold")
        for column, row in enumerate((order if end == "Lowest" else order[::-1])[:SHEET_COLUMNS].tolist()):
            axes = strip.add_axes((column / SHEET_COLUMNS, 0.02, 1 / SHEET_COLUMNS, 0.68))
            axes.imshow(source.middle_slice(row)[0].numpy(), cmap="gray", vmin=0, vmax=255)
            axes.set_title(f"row {row + 1}: {weights[row]:.2f}\n{plain(source.data[row].label)}", size=9)
            axes.set_axis_off()
    return figure
