"""Classification metrics, with intervals from resampling patients."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

CALIBRATION_BINS = 10
RESAMPLES = 500
Figures = dict[str, float | None]


def headline_metrics(truth: np.ndarray, probabilities: np.ndarray) -> dict[str, float | None]:
    """`truth` [N] class indices; `probabilities` [N, classes]. Macro averages run over the classes in `truth`."""
    right, present = probabilities.argmax(axis=1) == truth, np.unique(truth)
    by_class = {name: values[present] for name, values in _by_class(_confusion(truth, probabilities)).items()}
    areas = [area_under_roc(truth == label, probabilities[:, label]) for label in present if len(present) > 1]
    confidence = probabilities.max(axis=1)
    return {
        "macro_f1": float(by_class["f1"].mean()),
        "accuracy": float(right.mean()),
        "precision": float(by_class["precision"].mean()),
        "recall": float(by_class["recall"].mean()),
        "auc": float(np.mean(areas)) if areas else None,
        "ece": float(np.abs(np.bincount(confidence_bins(confidence), right - confidence)).sum() / len(truth)),
    }


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    return np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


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
    headlines, confusions = _measured((truth, draw) for draw in draws)
    resampled_headlines, resampled = _measured(_resamples(truth, draws, patients))
    by_class = [_by_class(confusion) for confusion in confusions]
    return {
        **_summarised(headlines, resampled_headlines),
        "classes": list(classes),
        "per_class": {
            name: {key: float(np.mean([draw[key][label] for draw in by_class])) for key in by_class[0]}
            | {"support": int(confusions[0][label].sum())}
            | _summarised(*([_rates(one, label) for one in some] for some in (confusions, resampled)))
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


def _rates(confusion: np.ndarray, label: int) -> Figures:
    """Of one class against the rest; None where there is nothing to divide by."""
    hit, true, called, total = (
        confusion[label, label],
        confusion[label].sum(),
        confusion[:, label].sum(),
        confusion.sum(),
    )
    rejected = total - true - called + hit
    ratios = {"sensitivity": (hit, true), "specificity": (rejected, total - true)}
    ratios |= {"ppv": (hit, called), "npv": (rejected, total - called)}
    return {name: float(part / whole) if whole else None for name, (part, whole) in ratios.items()}


def _resamples(truth: np.ndarray, draws: np.ndarray, patients: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A patient's scans are drawn together, since they are not independent."""
    generator, (_, patient_of) = np.random.default_rng(0), np.unique(patients, return_inverse=True)
    count = patient_of.max() + 1
    for number in range(RESAMPLES):
        times = np.bincount(generator.integers(count, size=count), minlength=count)
        rows = np.repeat(np.arange(len(truth)), times[patient_of])
        yield truth[rows], draws[number % len(draws), rows]


def _measured(samples: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[list[Figures], list[np.ndarray]]:
    both = [(headline_metrics(*sample), _confusion(*sample)) for sample in samples]
    return [headline for headline, _ in both], [confusion for _, confusion in both]


def _summarised(draws: list[Figures], resamples: list[Figures]) -> dict[str, Any]:
    """Each figure's mean over the draws, and its 95% percentile interval over the resamples."""
    found, spread = (
        {name: [value for one in some if (value := one[name]) is not None] for name in draws[0]}
        for some in (draws, resamples)
    )
    intervals = {
        name: np.percentile(values, (2.5, 97.5)).tolist() if values else None for name, values in spread.items()
    }
    return {name: float(np.mean(values)) if values else None for name, values in found.items()} | {
        "intervals": intervals
    }
