"""Honest probabilities, and when to ask a person: both fitted on patients that the model did not learn from."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from scipy.special import log_softmax

from custom.data.splits import LEAST_CALIBRATION_PATIENTS, LEAST_CALIBRATION_PATIENTS_A_CLASS
from custom.evaluation.familiarity import TypicalFeatures
from custom.networks.model_file import ModelCard
from custom.networks.scaling import scaled, two_questions

SHARPNESS_RANGE = (1e-3, 10.0)
UNSURE_SHARE = 0.1
CONFIDENCE_RANGE = (0.6, 0.9)  # a weak model is unsure of more than that share, and a strong one of less
LEAST_NORMAL_CONFIDENCE = 0.8  # a missed disease costs more than a misnamed one
UNFAMILIAR_DEVIATIONS = 2.5
UNSURE, UNFAMILIAR = "the model is unsure", "the scan is unlike the model's training data"


@dataclass
class Calibration:
    """The `calibration` of a model's card. With no `typical`, too few patients were held out to set thresholds.

    Attributes:
        sharpness: multiplies the logits of the classes other than `normal`; one over the temperature.
        normal: the healthy class's index, where the head asks about health apart. That answer is far surer than
            which disease, so it has a `normal_sharpness` and a `normal_shift` of its own.
        typical: `TypicalFeatures` as text.
        most_normal: each held-out diseased patient's highest probability of the normal class, in rising order.
        target_sensitivity: the share of diseased patients that must not be called normal with status `ok`.
    """

    patients: int = 0
    sharpness: float = 1.0
    normal: int | None = None
    normal_sharpness: float = 1.0
    normal_shift: float = 0.0
    least_confidence: float = 1.0
    least_normal_confidence: float = 1.0
    typical: str = ""
    most_distance: float = 0.0
    most_normal: list[float] = field(default_factory=list)
    target_sensitivity: float | None = None

    @classmethod
    def of(cls, card: ModelCard) -> Calibration:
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
    ) -> Calibration:
        """`logits` [N, classes] and `distances` [N] of held-out cases; `typical` of the final model's training data."""
        count = len(set(patients))
        normal = None if card.normal_class is None else card.classes.index(card.normal_class)
        fitted, diseased = cls(count), truth != normal
        if normal is None or not card.network.get("top_slices") or "few_shot_head" in card.network:
            fitted.sharpness = fit_scaling(logits, truth, count)[0]
        else:
            fitted.normal, (kinds, health) = normal, map(np.asarray, two_questions(torch.tensor(logits), normal))
            fitted.normal_sharpness, fitted.normal_shift = fit_scaling(health, diseased * 1, count, shifts=True)
            if diseased.any():
                kind = (truth - (truth > normal))[diseased]
                fitted.sharpness = fit_scaling(kinds[diseased], kind, len(set(patients[diseased])))[0]
        rarest = min(len(set(patients[truth == label])) for label in range(len(card.classes)))
        if typical is None or count < LEAST_CALIBRATION_PATIENTS or rarest < LEAST_CALIBRATION_PATIENTS_A_CLASS:
            return fitted
        probabilities, logs = fitted.probabilities(logits), np.log(distances)
        fitted.least_confidence = float(np.quantile(probabilities.max(axis=1), UNSURE_SHARE).clip(*CONFIDENCE_RANGE))
        fitted.least_normal_confidence = max(fitted.least_confidence, LEAST_NORMAL_CONFIDENCE)
        fitted.typical = typical.as_text()
        fitted.most_distance = math.exp(logs.mean() + UNFAMILIAR_DEVIATIONS * logs.std(ddof=1))
        if normal is not None:
            highest = np.zeros(patients.max() + 1)
            np.maximum.at(highest, patients[diseased], probabilities[diseased, normal])
            fitted.most_normal = np.sort(highest[np.unique(patients[diseased])]).tolist()
        return fitted

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        scaling = self.sharpness, self.normal, self.normal_sharpness, self.normal_shift
        return scaled(torch.tensor(logits, dtype=torch.float64), *scaling).exp().numpy()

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
        if confidence < (least := self.least_normal_confidence if called_normal else self.least_confidence):
            doubts.append(f"{UNSURE}: under {least:.0%}; if that is common here, run pneumonia-ct adapt")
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


def fit_scaling(logits: np.ndarray, truth: np.ndarray, patients: int, shifts: bool = False) -> tuple[float, float]:
    """The factor on `logits` [N, classes], and the shift of the first class's, with the least cross-entropy.

    As in Platt's method, the targets are softened, here by half a patient for each class (Jeffreys' prior), so
    that a few right answers in a row do not pass for certainty.
    """
    from scipy.optimize import minimize  # slow to import, and scoring does not need it

    classes = logits.shape[-1]
    targets = (np.eye(classes)[truth] * patients + 0.5) / (patients + classes / 2)

    def loss(scaling: np.ndarray) -> float:
        moved = scaling[0] * logits.astype(float) + scaling[1] * np.eye(classes)[0]
        return float(-(targets * log_softmax(moved, axis=-1)).mean())

    free = shifts and len(set(truth)) > 1 and patients >= LEAST_CALIBRATION_PATIENTS  # it can change answers
    sharpness, shift = minimize(loss, [1.0, 0.0], bounds=[SHARPNESS_RANGE, (None, None) if free else (0, 0)]).x
    return float(sharpness), float(shift)
