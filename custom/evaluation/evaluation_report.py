"""report.html for labelled scans: how good the model is, how far to trust that, and where it fails."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from custom.data.labels import Case
from custom.data.scan import Scan
from custom.evaluation.audit import Audit
from custom.evaluation.evidence import Evidence
from custom.evaluation.plots import png, trust_figure
from custom.evaluation.predictions import Prediction, reconcile
from custom.evaluation.scan_report import write_report
from custom.networks.model_file import ModelCard

SHOWN_MISTAKES = 8


class Scored(NamedTuple):
    """The cases that got a prediction, with their class indices and patient numbers."""

    cases: Sequence[Case]
    rows: Sequence[Prediction]
    truth: Sequence[int]
    patients: np.ndarray

    def probabilities(self) -> np.ndarray:
        return np.array([row.probabilities for row in self.rows])


def write_evaluation_report(
    path: Path,
    scored: Scored,
    metrics: dict[str, Any],
    audit: Audit,
    predictions: Sequence[Prediction],
    evidence_of: Callable[[Scan], Evidence | None],
    card: ModelCard,
    root: Path,
    training: dict[str, Any] | None = None,
) -> None:
    """`training`: the `curves`, the `lowest_weights` and the `best_epoch` of the run that made the model."""
    answers = zip(reconcile(scored.rows), scored.truth, strict=True)
    wrong = [(row, card.classes[label]) for row, label in answers if row.label != card.classes[label]]
    wrong.sort(key=lambda mistake: (mistake[0].status != "ok", -max(mistake[0].probabilities)))
    plot = png(trust_figure(np.array(scored.truth), scored.probabilities(), card.classes, metrics["review"]))
    content = {"metrics": metrics, "audit": audit, "training": training, "plot": plot}
    content |= {"mistakes": wrong[:SHOWN_MISTAKES], "mistake_count": len(wrong)}
    write_report(path, predictions, evidence_of, card, root, "evaluation_report.html", **content)
