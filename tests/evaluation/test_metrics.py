import numpy as np
import pytest
from sklearn import metrics as sklearn

from custom.evaluation.metrics import balanced_loss, full_metrics, headline_metrics


def random_predictions(count):
    generator = np.random.default_rng(0)
    return generator.choice(3, count, p=[0.6, 0.3, 0.1]), generator.dirichlet(np.ones(3), count)


def test_metrics_equal_scikit_learns():
    truth, probabilities = random_predictions(80)
    found = headline_metrics(truth, probabilities)
    assert found["macro_f1"] == pytest.approx(sklearn.f1_score(truth, probabilities.argmax(1), average="macro"))
    assert found["auc"] == pytest.approx(sklearn.roc_auc_score(truth, probabilities, multi_class="ovr"))
    expected = sklearn.log_loss(truth, probabilities, sample_weight=1 / np.bincount(truth)[truth])
    assert balanced_loss(truth, probabilities) == pytest.approx(expected)


def test_calibration_error_of_a_known_case():
    probabilities = np.array([[0.95, 0.05]] * 4 + [[0.35, 0.65]] * 4)
    found = headline_metrics(np.array([0, 0, 0, 1, 1, 1, 1, 1]), probabilities)
    assert found["ece"] == pytest.approx((abs(0.75 - 0.95) + abs(1 - 0.65)) / 2)


def test_repeating_each_patients_scan_does_not_narrow_the_intervals():
    truth, probabilities = random_predictions(30)
    once = full_metrics(truth, probabilities, np.arange(30), "abc")
    repeated = full_metrics(truth.repeat(5), probabilities.repeat(5, axis=0), np.arange(30).repeat(5), "abc")
    low, high = once["intervals"]["accuracy"]
    assert low < once["accuracy"] < high
    assert repeated["intervals"]["accuracy"] == pytest.approx([low, high])


def test_a_folder_of_one_class_has_no_auc():
    found = full_metrics(np.zeros(3, int), np.array([[0.9, 0.1]] * 3), np.arange(3), "ab")
    assert (found["auc"], found["intervals"]["auc"], found["macro_f1"]) == (None, None, 1)


def test_draws_are_averaged_and_never_ensembled_and_ties_count_half():
    truth, probabilities = random_predictions(80)
    draws = np.stack([probabilities.round(1), probabilities[::-1]])
    found = full_metrics(truth, draws, np.arange(80), "abc")
    for name, score in {"precision": sklearn.precision_score, "recall": sklearn.recall_score}.items():
        by_class = np.mean([score(truth, draw.argmax(axis=1), average=None) for draw in draws], axis=0)
        assert [found["per_class"][label][name] for label in "abc"] == pytest.approx(by_class)
        assert found[name] == pytest.approx(by_class.mean())
    assert found["auc"] == pytest.approx(np.mean([sklearn.roc_auc_score(np.eye(3)[truth], draw) for draw in draws]))
    confusions = [sklearn.confusion_matrix(truth, draw.argmax(axis=1)) for draw in draws]
    assert found["confusion"] == np.mean(confusions, axis=0).tolist()


def test_rates_of_a_known_table():
    truth, answers = np.repeat([0, 0, 1, 1], [8, 2, 3, 7]), np.repeat([0, 1, 0, 1], [8, 2, 3, 7])
    found = full_metrics(truth, np.eye(3)[answers], np.arange(20), "abc")["per_class"]
    rates = [found["a"][name] for name in ("sensitivity", "specificity", "ppv", "npv")]
    assert rates == pytest.approx([8 / 10, 7 / 10, 8 / 11, 7 / 9])
    assert found["a"]["intervals"]["npv"][0] < 7 / 9 < found["a"]["intervals"]["npv"][1]
    assert (found["c"]["sensitivity"], found["c"]["ppv"], found["c"]["specificity"]) == (None, None, 1)
