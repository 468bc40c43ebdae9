"""How well features that say nothing of disease predict the class."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from custom.data.preprocessing import Prepared
from custom.data.scan import Scan
from custom.data.splits import patient_folds

FOLDS = 5
MOST_CASES = 2000
LEAST_GAIN, LEAST_DEVIATIONS = 0.1, 3


@dataclass
class Shortcut:
    """`accuracy` counts each class equally, and is on held-out patients. `found`: clearly above `chance`."""

    feature: str
    accuracy: float
    chance: float
    found: bool


def trivial_features(scan: Scan, prepared: Prepared) -> dict[str, list[float]]:
    scanner = scan.scanner or Path(scan.files[0]).suffix.casefold()
    return {
        "display window": prepared.levels,
        "slice count": [scan.slice_count],
        "image size": list(prepared.shape),
        "lung masking": [prepared.masked],
        "scanner or file type": [zlib.crc32(scanner.encode(errors="replace")) >> bit & 1 for bit in range(16)],
    }


def find_shortcuts(
    features: Sequence[dict[str, list[float]]], labels: np.ndarray, patients: np.ndarray
) -> list[Shortcut]:
    """Empty unless there are two classes, each with two patients."""
    rows = np.random.default_rng(0).permutation(len(labels))[:MOST_CASES]
    labels, patients = np.unique(labels[rows], return_inverse=True)[1], patients[rows]
    counts = np.array([len(set(patients[labels == label])) for label in range(labels.max() + 1)])
    if len(counts) < 2 or counts.min() < 2:
        return []
    folds, chance = patient_folds(labels, patients, np.ones(len(rows), bool), FOLDS, seed=0), 1 / len(counts)
    deviation = np.sqrt(chance * (1 - chance) * (1 / counts).sum()) / len(counts)  # of a guesser's accuracy
    shortcuts = []
    for name in features[0]:
        accuracy = _held_out_accuracy(np.array([features[row][name] for row in rows.tolist()], float), labels, folds)
        found = accuracy - chance > max(LEAST_GAIN, LEAST_DEVIATIONS * deviation)
        shortcuts.append(Shortcut(name, accuracy, chance, bool(found)))
    return shortcuts


def _held_out_accuracy(values: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> float:
    answers = np.zeros_like(labels)
    for fold in range(folds.max() + 1) if np.ptp(values, axis=0).any() else ():
        forest = RandomForestClassifier(20, min_samples_leaf=3, class_weight="balanced", random_state=0)
        answers[folds == fold] = forest.fit(values[folds != fold], labels[folds != fold]).predict(values[folds == fold])
    return float(np.mean(np.bincount(labels, answers == labels) / np.bincount(labels)))
