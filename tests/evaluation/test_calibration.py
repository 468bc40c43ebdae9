import numpy as np
import pytest
from scipy.special import softmax

from custom.evaluation.calibration import fit_sharpness


def test_a_known_temperature_is_recovered():
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(5000, 3)) * 2
    truth = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_sharpness(4 * logits, truth, patients=5000) == pytest.approx(1 / 4, rel=0.05)


def test_six_right_answers_give_laplaces_seven_in_eight_and_guesses_give_a_half():
    truth = np.arange(6) % 2
    logits = 9 * np.eye(2)[truth]
    assert softmax(fit_sharpness(logits, truth, 6) * logits[0])[0] == pytest.approx(7 / 8, abs=1e-3)
    assert softmax(fit_sharpness(logits, np.zeros(6, int), 6) * logits[0])[0] == pytest.approx(0.5, abs=0.01)
