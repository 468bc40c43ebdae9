"""Compare a model's predictions with labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from custom.data.label_files import plain_form
from custom.data.labels import Case
from custom.data.patients import patient_numbers
from custom.errors import InputError
from custom.evaluation.metrics import full_metrics
from custom.evaluation.predictions import Prediction
from custom.networks.model_file import ModelCard


def class_indices(cases: Sequence[Case], card: ModelCard) -> list[int]:
    index_of = {plain_form(name): index for index, name in enumerate(card.classes)}
    if unknown := sorted({case.label for case in cases if plain_form(case.label) not in index_of}):
        raise InputError(f"The model has no class {unknown[0]!r}. Use its names: {', '.join(card.classes)}.")
    return [index_of[plain_form(case.label)] for case in cases]


def measure(cases: Sequence[Case], predictions: Sequence[Prediction], card: ModelCard) -> dict[str, Any]:
    """Metrics over every case that got a prediction, `review` included."""
    scored = [index for index, row in enumerate(predictions) if row.probabilities]
    if not scored:
        raise InputError("No scan could be scored. predictions.csv gives the reason for each.")
    truth, patients = np.array(class_indices(cases, card))[scored], np.array(patient_numbers(cases))[scored]
    probabilities = np.array([predictions[index].probabilities for index in scored])
    metrics = full_metrics(truth, probabilities, patients, card.classes)
    return {**metrics, "unscored": len(cases) - len(scored), "phantom": card.phantom}


def summary(metrics: dict[str, Any]) -> str:
    low, high = metrics["intervals"]["macro_f1"]
    return (
        f"macro-F1 {metrics['macro_f1']:.3f} (95% interval {low:.2f} to {high:.2f}), "
        f"accuracy {metrics['accuracy']:.3f}, on {metrics['scans']} scans of {metrics['patients']} patients."
    )
