"""report.html for a scored folder: one self-contained page, most urgent scan first."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from custom.data.scan import Scan
from custom.evaluation.calibration import Calibration
from custom.evaluation.evidence import Evidence
from custom.evaluation.pages import write_page
from custom.evaluation.predictions import Prediction, reconcile
from custom.networks.model_file import ModelCard


def urgency(row: Prediction, card: ModelCard) -> tuple[int, float]:
    """Lowest first: disease, what needs review, what could not be read, the rest, and what is not a chest."""
    group = {"review": 1, "failed": 2, "ok": 3, "skipped": 4}[row.status]
    if not row.label:
        return group, 0
    if card.normal_class is None:
        return group, max(row.probabilities)
    return group if row.label == card.normal_class else 0, row.probabilities[card.classes.index(card.normal_class)]


def write_report(
    path: Path,
    predictions: Sequence[Prediction],
    evidence_of: Callable[[Scan], Evidence | None],
    card: ModelCard,
    root: Path,
    template: str = "scan_report.html",
    **content: Any,
) -> None:
    """Pictures are fetched one row at a time, so memory does not grow with the page."""
    rows = sorted(reconcile(predictions), key=lambda row: urgency(row, card))
    counts = Counter(row.status for row in rows)
    content |= {"rows": rows, "counts": counts, "card": card, "calibration": Calibration.of(card)}
    write_page(path, template, root=root, evidence_of=evidence_of, **content)
