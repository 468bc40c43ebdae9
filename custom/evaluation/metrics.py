"""Classification metrics, with intervals from resampling patients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support, roc_auc_score

CALIBRATION_BINS = 10
RESAMPLES = 500


def headline_metrics(truth: np.ndarray, probabilities: np.ndarray) -> dict[str, float | None]:
    """`truth` [N] class indices; `probabilities` [N, classes]. Macro averages run over the classes in `truth`."""
    answers, present = probabilities.argmax(axis=1), np.unique(truth)
    right = answers == truth
    f1 = [2 * right[truth == label].sum() / ((truth == label).sum() + (answers == label).sum()) for label in present]
    areas = [roc_auc_score(truth == label, probabilities[:, label]) for label in present if len(present) > 1]
    confidence = probabilities.max(axis=1)
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return {
        "macro_f1": float(np.mean(f1)),
        "accuracy": float(right.mean()),
        "auc": float(np.mean(areas)) if areas else None,
        "ece": float(np.abs(np.bincount(bins, right - confidence)).sum() / len(truth)),
    }


def balanced_loss(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """Cross-entropy, with each class counting equally."""
    losses = -np.log(probabilities[np.arange(len(truth)), truth].clip(1e-300))
    return float(np.mean([losses[truth == label].mean() for label in np.unique(truth)]))


def full_metrics(
    truth: np.ndarray, probabilities: np.ndarray, patients: np.ndarray, classes: Sequence[str]
) -> dict[str, Any]:
    """The content of metrics.json."""
    answers, labels = probabilities.argmax(axis=1), np.arange(len(classes))
    columns = precision_recall_fscore_support(truth, answers, labels=labels, zero_division=0)
    return {
        **headline_metrics(truth, probabilities),
        "intervals": _intervals(truth, probabilities, patients),
        "classes": list(classes),
        "per_class": {
            name: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "support": int(support)}
            for name, precision, recall, f1, support in zip(classes, *columns, strict=True)
        },
        "confusion": confusion_matrix(truth, answers, labels=labels).tolist(),
        "scans": len(truth),
        "patients": len(np.unique(patients)),
    }


def _intervals(truth: np.ndarray, probabilities: np.ndarray, patients: np.ndarray) -> dict[str, list[float] | None]:
    """95% percentile bootstrap. A patient's scans are drawn together, since they are not independent."""
    generator, (_, patient_of) = np.random.default_rng(0), np.unique(patients, return_inverse=True)
    count = patient_of.max() + 1
    draws = []
    for _ in range(RESAMPLES):
        times = np.bincount(generator.integers(count, size=count), minlength=count)
        rows = np.repeat(np.arange(len(truth)), times[patient_of])
        draws.append(headline_metrics(truth[rows], probabilities[rows]))
    values = {name: [value for draw in draws if (value := draw[name]) is not None] for name in draws[0]}
    return {name: np.percentile(found, (2.5, 97.5)).tolist() if found else None for name, found in values.items()}
