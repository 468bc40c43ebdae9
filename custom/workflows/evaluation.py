"""Compare a model's predictions with labels."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from custom.data.cache import ScanCache
from custom.data.grouping import grouped
from custom.data.label_files import plain_form
from custom.data.labels import Case, read_labelled_set
from custom.data.marks import recognised
from custom.data.patients import patient_numbers
from custom.data.preprocessing import Prepared
from custom.data.scan import Scan
from custom.errors import InputError
from custom.evaluation.calibration import UNFAMILIAR, UNSURE
from custom.evaluation.evaluation_report import Scored, write_evaluation_report
from custom.evaluation.metrics import full_metrics
from custom.evaluation.predictions import Prediction, reconcile
from custom.files import write_json
from custom.networks.model_file import ModelCard
from custom.workflows.preparation import audited
from custom.workflows.scoring import ScoringJob

logger = logging.getLogger(__name__)


class EvaluationJob(ScoringJob):
    """Scans are kept in a cache, from which the audit reads them after scoring."""

    @cached_property
    def cache(self) -> ScanCache:
        return ScanCache(self.output / "cache", self.preprocessing, self.card.takes)

    def find(self, location: Path) -> tuple[Path, list[Scan]]:
        labelled = read_labelled_set(location)
        class_indices(labelled.cases, self.card)
        self.cases = labelled.cases
        return labelled.root, [case.scan for case in self.cases]

    def prepare(self, scan: Scan) -> Prepared:
        self.cache.fill(scan)
        return self.cache(scan)

    def sum_up(self, predictions: list[Prediction]) -> None:
        cases = [case for case, row in zip(self.cases, predictions, strict=True) if row.label]
        if not cases:
            raise InputError("No scan could be scored. predictions.csv gives the reason for each.")
        marks = [self.cache.fill(case.scan).marks for case in cases]  # a resumed run may have lost its cache
        audit = audited(cases, self.cache)
        patients = np.array(patient_numbers(cases, duplicates=audit.pairs))
        scored = Scored(cases, [row for row in predictions if row.label], class_indices(cases, self.card), patients)
        metrics = measure(scored, self.card, len(predictions), recognised(self.card.seen, marks, patients.tolist()))
        write_json(self.output / "metrics.json", metrics)
        if self.report:
            page, evidence_of = self.output / "report.html", self.journal.evidence
            write_evaluation_report(page, scored, metrics, audit, predictions, evidence_of, self.card, self.root)
        logger.info("%s%s", "Phantom model: " * self.card.phantom, summary(metrics))


def class_indices(cases: Sequence[Case], card: ModelCard) -> list[int]:
    index_of = {plain_form(name): index for index, name in enumerate(card.classes)}
    if unknown := sorted({case.label for case in cases if plain_form(case.label) not in index_of}):
        raise InputError(f"The model has no class {unknown[0]!r}. Use its names: {', '.join(card.classes)}.")
    return [index_of[plain_form(case.label)] for case in cases]


def measure(scored: Scored, card: ModelCard, total: int, seen: np.ndarray) -> dict[str, Any]:
    """Over every case that got a prediction, `review` included, out of `total`. `seen` marks those trained on."""
    truth, probabilities, patients = np.array(scored.truth), scored.probabilities(), scored.patients
    people = grouped(range(len(truth)), lambda row: (patients[row], truth[row]))
    firsts, means = [rows[0] for rows in people], np.array([probabilities[rows].mean(axis=0) for rows in people])
    return full_metrics(truth, probabilities, patients, card.classes) | {
        "by_patient": full_metrics(truth[firsts], means, patients[firsts], card.classes),
        "review": _review_figures(reconcile(scored.rows), [card.classes[label] for label in truth], card),
        "patients_seen_in_training": len(set(patients[seen])),
        "unscored": total - len(truth),
        "phantom": card.phantom,
    }


def _review_figures(rows: Sequence[Prediction], labels: Sequence[str], card: ModelCard) -> dict[str, float | None]:
    def share(hits: Sequence[bool]) -> float | None:
        return float(np.mean(hits)) if len(hits) else None

    answers = list(zip(rows, labels, strict=True))
    diseased = [row for row, label in answers if card.normal_class not in (None, label)]
    return {
        "share": share([row.status == "review" for row in rows]),
        "share_unsure": share([UNSURE in row.reason for row in rows]),
        "share_unfamiliar": share([UNFAMILIAR in row.reason for row in rows]),
        "error_among_ok": share([row.label != label for row, label in answers if row.status == "ok"]),
        "diseased_passed_as_normal": share([(row.label, row.status) == (card.normal_class, "ok") for row in diseased]),
    }


def summary(metrics: dict[str, Any]) -> str:
    (low, high), seen = metrics["intervals"]["macro_f1"], metrics["patients_seen_in_training"]
    return (
        f"macro-F1 {metrics['macro_f1']:.3f} (95% interval {low:.2f} to {high:.2f}), "
        f"accuracy {metrics['accuracy']:.3f}, on {metrics['scans']} scans of {metrics['patients']} patients; "
        f"{metrics['review']['share']:.0%} sent to review."
    ) + f"\nThe model was trained on {seen} of these patients, so the figures flatter it." * (seen > 0)
