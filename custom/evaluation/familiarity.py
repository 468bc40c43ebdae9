"""How far a scan lies from a model's training data, in the encoder's features."""

import base64
import io
from typing import NamedTuple

import numpy as np

MOST_SCANS = 512
MOST_AXES = 16
SCANS_AN_AXIS = 8  # so that the axes describe the set, and no single scan


class TypicalFeatures(NamedTuple):
    """A Gaussian: `centre` and `spread` [D] standardise; `axes` [K, D] hold the main directions of variation.

    `variances` [K + 1] are along each axis, and then along any other direction.
    """

    centre: np.ndarray
    spread: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, scans: np.ndarray) -> TypicalFeatures:
        """`scans` [N, D]: each one's mean slice features."""
        centre, deviation = scans.mean(axis=0), scans.std(axis=0)
        spread, count = deviation + 0.1 * deviation.mean() + 1e-6, min(MOST_AXES, len(scans) // SCANS_AN_AXIS)
        _, lengths, axes = np.linalg.svd((scans - centre) / spread, full_matrices=False)
        variances = lengths**2 / len(scans)
        rest = variances[count:].sum() / (scans.shape[1] - count)
        return cls(centre, spread, axes[:count], np.append(variances[:count], rest) + 1e-6)

    def distances(self, scans: np.ndarray) -> np.ndarray:
        """Mahalanobis distances [N], scaled so that a training scan's is about 1."""
        standard = (scans - self.centre) / self.spread
        along = (standard @ self.axes.T) ** 2
        rest = (standard**2).sum(axis=1) - along.sum(axis=1)
        return np.sqrt((np.c_[along, rest.clip(0)] / self.variances).sum(axis=1) / scans.shape[1])

    def as_text(self) -> str:
        buffer = io.BytesIO()
        np.savez(buffer, *(part.astype(np.float32) for part in self))
        return base64.b64encode(buffer.getvalue()).decode()

    @classmethod
    def from_text(cls, text: str) -> TypicalFeatures:
        return cls(*np.load(io.BytesIO(base64.b64decode(text))).values())
