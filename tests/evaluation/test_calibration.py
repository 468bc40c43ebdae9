import numpy as np
import pytest
from scipy.special import softmax

from custom.evaluation.calibration import Calibration, fit_sharpness
from custom.evaluation.familiarity import TypicalFeatures
from custom.networks.model_file import ModelCard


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


CARD = ModelCard(["ill", "normal"], "normal", "volumes", False, {}, {})
TYPICAL = TypicalFeatures.fit(np.eye(3))


def held_out(generator, count):
    truth = np.arange(count) % 2
    return 2 * np.eye(2)[truth] + generator.normal(size=(count, 2)), generator.lognormal(0, 0.2, count), truth


def test_the_target_sensitivity_holds_for_new_patients_on_average():
    generator, missed = np.random.default_rng(0), []
    for _ in range(150):
        fitted = Calibration.fit(*held_out(generator, 78), np.arange(78), TYPICAL, CARD)
        fitted.least_confidence, fitted.target_sensitivity = 0, 0.975
        normal = fitted.probabilities(held_out(generator, 200)[0][::2])[:, 1]
        missed += [value > 0.5 and not fitted.doubts(value, 0, called_normal=True) for value in normal]
    assert 0.015 < np.mean(missed) < 0.03
    fitted.target_sensitivity = 0.99
    assert "39 held-out diseased patients cannot vouch" in fitted.doubts(1, 0, called_normal=True)[0]


def test_each_reason_for_review_says_which_it_is():
    fitted = Calibration.fit(*held_out(np.random.default_rng(0), 200), np.arange(200), TYPICAL, CARD)
    assert fitted.doubts(0.95, 1, called_normal=False) == []
    (unsure,), (unfamiliar,) = fitted.doubts(0.6, 1, False), fitted.doubts(0.99, 2, False)
    assert "unsure" in unsure and "unlike" in unfamiliar and "adapt" in unsure and "adapt" in unfamiliar


@pytest.mark.parametrize("patients", [np.arange(200) % 18, np.arange(200) * (np.arange(200) % 2)])
def test_many_scans_of_few_patients_or_a_class_of_one_support_no_threshold(patients):
    fitted = Calibration.fit(*held_out(np.random.default_rng(0), 200), patients, TYPICAL, CARD)
    assert "too few patients" in fitted.doubts(1, 0, called_normal=False)[0]
