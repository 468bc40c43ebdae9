"""Classification metrics, with intervals from resampling patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

CALIBRATION_BINS = 10
RESAMPLES = 500


def headline_metrics(truth: np.ndarray, probabilities: np.ndarray) -> dict[str, float | None]:
    """`truth` [N] class indices; `probabilities` [N, classes]. Macro averages run over the classes in `truth`."""
    right, present = probabilities.argmax(axis=1) == truth, np.unique(truth)
    by_class = {name: values[present] for name, values in _by_class(_confusion(truth, probabilities)).items()}
    areas = [area_under_roc(truth == label, probabilities[:, label]) for label in present if len(present) > 1]
    confidence = probabilities.max(axis=1)
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return {
        "macro_f1": float(by_class["f1"].mean()),
        "accuracy": float(right.mean()),
        "precision": float(by_class["precision"].mean()),
        "recall": float(by_class["recall"].mean()),
        "auc": float(np.mean(areas)) if areas else None,
        "ece": float(np.abs(np.bincount(bins, right - confidence)).sum() / len(truth)),
    }


def area_under_roc(positive: np.ndarray, scores: np.ndarray) -> float:
    """scikit-learn's checks its input for 30 times as long as this takes, and the bootstrap calls it often."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    beaten = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def balanced_loss(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Cross-entropy, with each class counting equally."""
    losses = -np.log(probabilities[np.arange(len(truth)), truth].clip(1e-300))
    return float(np.mean([losses[truth == label].mean() for label in np.unique(truth)]))


def full_metrics(
    truth: np.ndarray, probabilities: np.ndarray, patients: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """The content of metrics.json. For `probabilities` [draws, N, classes], each figure is the mean over draws."""
    draws = probabilities.reshape(-1, len(truth), len(classes))
    confusions = [_confusion(truth, draw) for draw in draws]
    by_class, counts = [_by_class(confusion) for confusion in confusions], confusions[0].sum(axis=1)
    found = _collected([headline_metrics(truth, draw) for draw in draws])
    return {
        **{name: float(np.mean(values)) if values else None for name, values in found.items()},
        "intervals": _intervals(truth, draws, patients),
        "classes": list(classes),
        "per_class": {
            name: {key: float(np.mean([draw[key][label] for draw in by_class])) for key in by_class[0]}
            | {"support": int(counts[label])}
            for label, name in enumerate(classes)
        },
        "confusion": (confusions[0] if len(draws) == 1 else np.mean(confusions, axis=0)).tolist(),
        "scans": len(truth),
        "patients": len(np.unique(patients)),
    }


def _confusion(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    count = probabilities.shape[1]
    return np.bincount(truth * count + probabilities.argmax(axis=1), minlength=count**2).reshape(count, count)


def _by_class(confusion: np.ndarray) -> dict[str, np.ndarray]:
    right, called, true = confusion.diagonal(), confusion.sum(axis=0), confusion.sum(axis=1)
    return {
        "precision": right / called.clip(1),
        "recall": right / true.clip(1),
        "f1": 2 * right / (called + true).clip(1),
    }


def _intervals(truth: np.ndarray, draws: np.ndarray, patients: np.ndarray) -> dict[str, list[float] | None]:
    """95% percentile bootstrap. A patient's scans are drawn together, since they are not independent."""
    generator, (_, patient_of) = np.random.default_rng(0), np.unique(patients, return_inverse=True)
    count = patient_of.max() + 1
    samples = []
    for number in range(RESAMPLES):
        times = np.bincount(generator.integers(count, size=count), minlength=count)
        rows = np.repeat(np.arange(len(truth)), times[patient_of])
        samples.append(headline_metrics(truth[rows], draws[number % len(draws), rows]))
    found = _collected(samples)
    return {name: np.percentile(values, (2.5, 97.5)).tolist() if values else None for name, values in found.items()}


def _collected(samples: list[dict[str, float | None]]) -> dict[str, list[float]]:
    return {name: [value for sample in samples if (value := sample[name]) is not None] for name in samples[0]}
