import pytest
import torch

from custom.engines.weighting import LearnedWeights, OnlineWeights


@pytest.mark.parametrize("scale", [1.0, 1e-14, 1e-30])
def test_a_step_does_not_depend_on_the_scale_and_moves_only_the_batch(scale):
    weights = LearnedWeights(4, rate=0.1)
    weights.update(torch.tensor([0, 2]), torch.tensor([1.0, -1.0]) * scale)
    weights.update(torch.tensor([1]), torch.tensor([1.0]) * scale)
    assert weights.values.tolist() == pytest.approx([0.4, 0.4, 0.6, 0.5])


def test_weights_reach_both_bounds_and_stay_within_them():
    weights = LearnedWeights(2, rate=0.2)
    for _ in range(5):
        weights.update(torch.arange(2), torch.tensor([1.0, -1.0]))
    assert weights.values.tolist() == [0, 1]


def test_online_weights_use_only_the_examples_that_help_in_this_step():
    weights, rows = OnlineWeights(5, rate=0.2), torch.tensor([4, 0, 2])
    weights.update(rows, torch.tensor([-1e-9, 5e-9, -2e-9]))
    assert weights(rows).tolist() == pytest.approx([1, 0, 2])
    assert weights.values.tolist() == pytest.approx([0.4, 0.5, 0.6, 0.5, 0.6])


def test_a_zero_hypergradient_changes_nothing():
    weights = LearnedWeights(2)
    weights.update(torch.arange(2), torch.zeros(2))
    assert weights.values.tolist() == [0.5, 0.5]
