"""Honest probabilities, and when to ask a person: both fitted on patients that the model did not learn from."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from custom.data.splits import LEAST_CALIBRATION_PATIENTS, LEAST_CALIBRATION_PATIENTS_A_CLASS
from custom.evaluation.familiarity import TypicalFeatures
from custom.networks.model_file import ModelCard

SHARPNESS_RANGE = (1e-3, 10.0)
UNSURE_SHARE = 0.08
CONFIDENCE_RANGE = (0.7, 0.9)  # a weak model is unsure of more than that share, and a strong one of less
UNFAMILIAR_DEVIATIONS = 2.5
UNSURE, UNFAMILIAR = "the model is unsure", "the scan is unlike the model's training data"


@dataclass
class Calibration:
    """The `calibration` of a model's card. With no `typical`, too few patients were held out to set thresholds.

    Attributes:
        sharpness: multiplies the logits; one over the temperature.
        typical: `TypicalFeatures` as text.
        most_normal: each held-out diseased patient's highest probability of the normal class, in rising order.
        target_sensitivity: the share of diseased patients that must not be called normal with status `ok`.
    """

    patients: int = 0
    sharpness: float = 1.0
    least_confidence: float = 1.0
    typical: str = ""
    most_distance: float = 0.0
    most_normal: list[float] = field(default_factory=list)
    target_sensitivity: float | None = None

    @classmethod
    def of(cls, card: ModelCard) -> "Calibration":
        return cls(**card.calibration or {})

    @classmethod
    def fit(
        cls,
        logits: np.ndarray,
        distances: np.ndarray,
        truth: np.ndarray,
        patients: np.ndarray,
        typical: TypicalFeatures | None,
        card: ModelCard,
    ) -> "Calibration":
        """`logits` [N, classes] and `distances` [N] of held-out cases; `typical` of the final model's training data."""
        count = len(set(patients))
        fitted = cls(count, fit_sharpness(logits, truth, count))
        rarest = min(len(set(patients[truth == label])) for label in range(len(card.classes)))
        if typical is None or count < LEAST_CALIBRATION_PATIENTS or rarest < LEAST_CALIBRATION_PATIENTS_A_CLASS:
            return fitted
        probabilities, logs = fitted.probabilities(logits), np.log(distances)
        fitted.least_confidence = float(np.quantile(probabilities.max(axis=1), UNSURE_SHARE).clip(*CONFIDENCE_RANGE))
        fitted.typical = typical.as_text()
        fitted.most_distance = math.exp(logs.mean() + UNFAMILIAR_DEVIATIONS * logs.std(ddof=1))
        if card.normal_class is not None:
            normal = card.classes.index(card.normal_class)
            highest = np.zeros(patients.max() + 1)
            np.maximum.at(highest, patients[truth != normal], probabilities[truth != normal, normal])
            fitted.most_normal = np.sort(highest[np.unique(patients[truth != normal])]).tolist()
        return fitted

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(self.sharpness * logits.astype(float), axis=-1)

    @cached_property
    def _typical(self) -> TypicalFeatures:
        return TypicalFeatures.from_text(self.typical)

    def distance(self, scan_features: np.ndarray) -> float:
        return float(self._typical.distances(scan_features[None])[0]) if self.typical else 0.0

    def doubts(self, confidence: float, distance: float, called_normal: bool) -> list[str]:
        if not self.typical:
            return [
                f"too few patients were held out to know when this model is right ({self.patients}; it takes "
                f"{LEAST_CALIBRATION_PATIENTS}, with {LEAST_CALIBRATION_PATIENTS_A_CLASS} in every class)"
            ]
        doubts = []
        if distance > self.most_distance:
            doubts.append(f"{UNFAMILIAR}: run pneumonia-ct adapt on labelled scans from this site")
        if confidence < self.least_confidence:
            doubts.append(
                f"{UNSURE}: under {self.least_confidence:.0%}; if that is common here, run pneumonia-ct adapt"
            )
        if called_normal and self.target_sensitivity is not None:
            doubts += self._sensitivity_doubts(confidence, self.target_sensitivity)
        return doubts

    def _sensitivity_doubts(self, normal: float, target: float) -> list[str]:
        """A new diseased patient ranks anywhere among the held-out ones with equal chance (split conformal)."""
        rank = math.ceil(round((len(self.most_normal) + 1) * target, 9))
        if rank > len(self.most_normal):
            return [f"{len(self.most_normal)} held-out diseased patients cannot vouch for a sensitivity of {target:g}"]
        ruled_out = normal > self.most_normal[rank - 1]
        return [] if ruled_out else [f"disease is not ruled out at a sensitivity of {target:g}"]


def fit_sharpness(logits: np.ndarray, truth: np.ndarray, patients: int) -> float:
    """The factor on `logits` [N, classes] with the least cross-entropy.

    As in Platt's method, the targets are softened by the number of patients, so that a few right answers in a
    row do not pass for certainty.
    """
    classes = logits.shape[-1]
    targets = (np.eye(classes)[truth] * patients + 1) / (patients + classes)

    def loss(power: float) -> float:
        return float(-(targets * log_softmax(np.exp(power) * logits, axis=-1)).mean())

    return float(np.exp(minimize_scalar(loss, bounds=np.log(SHARPNESS_RANGE)).x))
