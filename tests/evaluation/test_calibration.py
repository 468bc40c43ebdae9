import numpy as np
import pytest
from scipy.special import expit, log_expit, softmax

from custom.evaluation.calibration import Calibration, fit_scaling
from custom.evaluation.familiarity import TypicalFeatures
from custom.networks.model_file import ModelCard


def test_a_known_temperature_is_recovered():
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(5000, 3)) * 2
    truth = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_scaling(4 * logits, truth, patients=5000) == pytest.approx((1 / 4, 0), rel=0.05)


def test_health_and_the_kind_of_disease_are_calibrated_apart():
    generator = np.random.default_rng(0)
    health, kind = generator.normal(size=(2, 8000)) * 2
    true = np.c_[expit(-health) * expit(kind), expit(health), expit(-health) * expit(-kind)]
    truth = (np.log(true) + generator.gumbel(size=true.shape)).argmax(axis=1)
    stated = np.c_[log_expit(3 * kind), health / 2 - 1, log_expit(-3 * kind)]
    card = ModelCard(["a", "normal", "b"], "normal", "volumes", False, {"top_slices": 1}, {})
    fitted = Calibration.fit(stated, np.ones(8000), truth, np.arange(8000), None, card)
    assert fitted.probabilities(stated) == pytest.approx(true, abs=0.03)


def test_six_right_answers_give_jeffreys_thirteen_in_fourteen_and_guesses_give_a_half():
    truth = np.arange(6) % 2
    logits = 9 * np.eye(2)[truth]
    assert softmax(fit_scaling(logits, truth, 6)[0] * logits[0])[0] == pytest.approx(13 / 14, abs=1e-3)
    assert softmax(fit_scaling(logits, np.zeros(6, int), 6)[0] * logits[0])[0] == pytest.approx(0.5, abs=0.01)


CARD = ModelCard(["ill", "normal"], "normal", "volumes", False, {}, {})
TYPICAL = TypicalFeatures.fit(np.eye(3))


def held_out(generator, count):
    truth = np.arange(count) % 2
    return 2 * np.eye(2)[truth] + generator.normal(size=(count, 2)), generator.lognormal(0, 0.2, count), truth


def test_the_target_sensitivity_holds_for_new_patients_on_average():
    generator, missed = np.random.default_rng(0), []
    for _ in range(150):
        fitted = Calibration.fit(*held_out(generator, 78), np.arange(78), TYPICAL, CARD)
        fitted.least_normal_confidence, fitted.target_sensitivity = 0, 0.975
        normal = fitted.probabilities(held_out(generator, 200)[0][::2])[:, 1]
        missed += [value > 0.5 and not fitted.doubts(value, 0, called_normal=True) for value in normal]
    assert 0.015 < np.mean(missed) < 0.03
    fitted.target_sensitivity = 0.99
    assert "39 held-out diseased patients cannot vouch" in fitted.doubts(1, 0, called_normal=True)[0]


def test_each_reason_for_review_says_which_it_is():
    fitted = Calibration.fit(*held_out(np.random.default_rng(0), 200), np.arange(200), TYPICAL, CARD)
    assert fitted.doubts(0.95, 1, called_normal=False) == []
    (unsure,), (unfamiliar,) = fitted.doubts(0.59, 1, False), fitted.doubts(0.99, 2, False)
    assert "unsure" in unsure and "unlike" in unfamiliar and "adapt" in unsure and "adapt" in unfamiliar
    assert "unsure" in fitted.doubts(0.79, 1, called_normal=True)[0]


@pytest.mark.parametrize("patients", [np.arange(200) % 18, np.arange(200) * (np.arange(200) % 2)])
def test_many_scans_of_few_patients_or_a_class_of_one_support_no_threshold(patients):
    fitted = Calibration.fit(*held_out(np.random.default_rng(0), 200), patients, TYPICAL, CARD)
    assert "too few patients" in fitted.doubts(1, 0, called_normal=False)[0]
