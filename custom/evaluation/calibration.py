"""Make probabilities match how often the model is right, on patients that it did not learn from."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

SHARPNESS_RANGE = (1e-3, 10.0)


def fit_sharpness(logits: np.ndarray, truth: np.ndarray, patients: int) -> float:
    """The factor on `logits` [..., N, classes] with the least cross-entropy: one over the temperature.

    As in Platt's method, the targets are softened by the number of patients, so that a few right answers in a
    row do not pass for certainty.
    """
    classes = logits.shape[-1]
    targets = (np.eye(classes)[truth] * patients + 1) / (patients + classes)

    def loss(power: float) -> float:
        return float(-(targets * log_softmax(np.exp(power) * logits, axis=-1)).mean())

    return float(np.exp(minimize_scalar(loss, bounds=np.log(SHARPNESS_RANGE)).x))
