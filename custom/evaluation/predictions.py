"""What is said of one scan, and predictions.csv."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from custom.data.preprocessing import Prepared
from custom.data.scan import Scan
from custom.evaluation.calibration import Calibration
from custom.evaluation.evidence import Evidence
from custom.files import csv_bytes, write_bytes
from custom.networks.model_file import ModelCard

COLUMNS = ("path", "study_uid", "series_uid", "series_description", "status", "reason", "prediction")
SAMPLING_COLUMNS = ("slices", "slices_scored", "largest_gap_slices", "largest_gap_mm")


@dataclass
class Prediction:
    """The gaps are the longest stretch within the lungs that the network did not see."""

    scan: Scan
    status: str
    reason: str = ""
    label: str = ""
    probabilities: Sequence[float] = ()
    slices_scored: int | None = None
    gap_slices: int | None = None
    gap_mm: float | None = None
    evidence: Evidence | None = None


def judge(
    scan: Scan, prepared: Prepared, logits: np.ndarray, distance: float, card: ModelCard, calibration: Calibration
) -> Prediction:
    """`distance`: from the model's training data."""
    probabilities = calibration.probabilities(logits).tolist()
    if not all(map(math.isfinite, probabilities)):
        return Prediction(scan, "failed", "the network's output is not finite")
    doubts = list(prepared.doubts)
    if card.phantom and not scan.phantom:
        doubts.append("the model was trained on phantoms, so its answer means nothing for a real scan")
    if card.takes == "slices" and scan.slice_count > 1:
        doubts.append("the model was trained on single slices, and this is a volume")
    label = card.classes[probabilities.index(max(probabilities))]
    doubts += calibration.doubts(max(probabilities), distance, called_normal=label == card.normal_class)
    sampling = len(prepared.indices), prepared.gap_slices, prepared.gap_mm
    return Prediction(scan, "review" if doubts else "ok", "; ".join(doubts), label, probabilities, *sampling)


def study_of(scan: Scan) -> tuple[str, str] | None:
    return (scan.patient_key, scan.study_uid) if scan.study_uid else None


def answers_by_study(predictions: Iterable[Prediction]) -> dict[object, set[str]]:
    answers: dict[object, set[str]] = {}
    for row in predictions:
        if row.label and (study := study_of(row.scan)):
            answers.setdefault(study, set()).add(row.label)
    return answers


def reconciled(row: Prediction, answers: dict[object, set[str]]) -> Prediction:
    """Send a scored series to review if its study has more than one answer."""
    labels = answers.get(study_of(row.scan), set())
    if not row.label or len(labels) < 2:
        return row
    doubt = f"the series of this study disagree: {', '.join(sorted(labels))}"
    return replace(row, status="review", reason="; ".join(filter(None, [row.reason, doubt])))


def reconcile(predictions: Sequence[Prediction]) -> list[Prediction]:
    answers = answers_by_study(predictions)
    return [reconciled(row, answers) for row in predictions]


def csv_row(row: Prediction, classes: Sequence[str], root: Path) -> list[object]:
    scan = row.scan
    return [
        *(scan.name(root), scan.study_uid, scan.series_uid, scan.description, row.status, row.reason, row.label),
        *([f"{value:.6f}" for value in row.probabilities] or [""] * len(classes)),
        *(scan.slice_count or None, row.slices_scored, row.gap_slices, row.gap_mm),
    ]


def write_predictions(path: Path, predictions: Sequence[Prediction], classes: Sequence[str], root: Path) -> None:
    header = [*COLUMNS, *(f"p_{name}" for name in classes), *SAMPLING_COLUMNS]
    write_bytes(path, csv_bytes([header, *(csv_row(row, classes, root) for row in reconcile(predictions))]))
