"""What is said of one scan, and predictions.csv."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from custom.data.preprocessing import Prepared
from custom.data.scan import Scan
from custom.files import csv_bytes, write_bytes
from custom.networks.model_file import ModelCard

COLUMNS = ("path", "study_uid", "series_uid", "series_description", "status", "reason", "prediction")


@dataclass
class Prediction:
    scan: Scan
    status: str
    reason: str = ""
    label: str = ""
    probabilities: Sequence[float] = ()


def judge(scan: Scan, prepared: Prepared, probabilities: list[float], card: ModelCard) -> Prediction:
    if not all(map(math.isfinite, probabilities)):
        return Prediction(scan, "failed", "the network's output is not finite")
    doubts = list(prepared.doubts)
    if card.phantom and not scan.phantom:
        doubts.append("the model was trained on phantoms, so its answer means nothing for a real scan")
    if card.takes == "slices" and scan.slice_count > 1:
        doubts.append("the model was trained on single slices, and this is a volume")
    label = card.classes[probabilities.index(max(probabilities))]
    return Prediction(scan, "review" if doubts else "ok", "; ".join(doubts), label, probabilities)


def write_predictions(path: Path, predictions: Sequence[Prediction], classes: Sequence[str], root: Path) -> None:
    rows = [
        [
            *(row.scan.name(root), row.scan.study_uid, row.scan.series_uid, row.scan.description),
            *(row.status, row.reason, row.label),
            *([f"{value:.6f}" for value in row.probabilities] or [""] * len(classes)),
        ]
        for row in predictions
    ]
    write_bytes(path, csv_bytes([[*COLUMNS, *(f"p_{name}" for name in classes)], *rows]))
