import numpy as np
import pytest
from scipy import stats

from custom.evaluation.comparison import summarise, write_comparison
from custom.evaluation.metrics import full_metrics
from tests.support import read_rows


def test_runs_are_paired_by_name_and_tested_as_scipy_does():
    own, reference = {"a": 0.8, "b": 0.9, "c": 0.7, "d": 0.5}, {"c": 0.68, "a": 0.71, "b": 0.85, "e": 0.1}
    found, test = summarise(own, reference), stats.ttest_rel([0.8, 0.9, 0.7], [0.71, 0.85, 0.68])
    expected = (4, 0.725, stats.tstd(list(own.values())), 0.16 / 3, *test.confidence_interval(), test.pvalue)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("own", [{"a": 0.75}, {"a": 0.75, "b": 0.85}])
def test_without_any_spread_there_is_a_gain_but_no_test(own):
    found = summarise(own, {"a": 0.5, "b": 0.6})
    assert (found.gain, found.gain_low, found.p) == (pytest.approx(0.25), None, None)


def test_class_names_stay_text(tmp_path):
    names = ["<script>x</script>", "=1+1"]
    metrics = full_metrics(np.array([0, 1, 1]), np.eye(2)[[0, 1, 0]], np.arange(3), names)
    write_comparison(tmp_path, {"nosrc": {"seed0": metrics}})
    assert "<script>" not in (tmp_path / "comparison.html").read_text()
    scores = {(row["class"], row["score"]): float(row["mean"]) for row in read_rows(tmp_path / "comparison.csv")}
    assert (scores["'=1+1", "precision"], scores["'=1+1", "recall"]) == (1, 0.5)
