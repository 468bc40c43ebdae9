"""Pooled training and the final fit, held to autograd and to scikit-learn."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from custom.data.batches import SOME_DISEASE, Batch, BatchStream
from custom.engines.compute import Compute
from custom.engines.final_fit import LOGITS_PER_UNIT, FinalFit
from custom.engines.hypergradient import ExactHypergradient
from custom.engines.learner import Learner
from custom.engines.pooled_trainer import PooledTrainer
from custom.networks import ScanClassifier
from tests.engines.test_hypergradient import RecordedWeights, SmoothEncoder

RATE, LAMBDA, NORMAL = 0.05, 0.7, 1
MEANINGS = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 1, 1]]).bool()


def batch(lengths):
    rows = torch.arange(len(lengths))
    return Batch(torch.randint(256, (sum(lengths), 1, 32, 32)).byte(), torch.tensor(lengths), rows % 3, rows)


def classifier(encoder, pooling):
    network = ScanClassifier(encoder, 3, pooling, 5, dropout=0, normal=NORMAL, top_slices=1).double()
    torch.nn.init.normal_(network.head.finder.weight), torch.nn.init.normal_(network.head.linear.weight)
    return network


def learner(network, meanings=None):
    return Learner(network, torch.optim.SGD(network.parameters(), RATE), None, torch.ones(3), meanings)


def pooled(target, source, batches):
    compute, weights = Compute("cpu", False), RecordedWeights(len(batches["source"].rows))
    weights.values = torch.rand(len(weights.values), dtype=torch.float64)
    return PooledTrainer(
        learner(source, MEANINGS if source is target else None),
        *(weights, LAMBDA, ExactHypergradient()),
        **{"target": learner(target), "batches": [batches], "compute": compute, "max_epochs": 1, "seed": 0},
    )


def losses(network, scans, meanings):
    chances = network.head(network.encoder(scans.slices.double() / 255), scans.lengths).softmax(dim=1)
    return -(chances * meanings[scans.labels]).sum(dim=1).log()


def test_a_painted_slice_may_be_any_disease():
    torch.manual_seed(0)
    network, scans = (
        classifier(SmoothEncoder(7), "mean"),
        batch([1, 1])._replace(labels=torch.tensor([SOME_DISEASE, 2])),
    )
    found = learner(network).losses(network.encoder(scans.slices.double() / 255), scans)
    torch.testing.assert_close(found, losses(network, scans, torch.tensor([[0] * 3, [0] * 3, [0, 0, 1], [1, 0, 1]])))


@pytest.mark.parametrize("pooling", ["mean", "lstm"])
@pytest.mark.parametrize("shares_head", [True, False])
def test_a_step_and_its_hypergradient_equal_autograd(shares_head, pooling):
    torch.manual_seed(0)
    target = classifier(SmoothEncoder(7), pooling)
    source = target if shares_head else classifier(target.encoder, "mean")
    batches = {"target": batch([3, 2, 4]), "source": batch([1, 2, 1, 1]), "validation": batch([2, 3])}
    before, source_before = copy.deepcopy((target, source))
    trainer = pooled(target, source, batches)
    trainer.step(batches)

    c, own = trainer.weights.values.clone().requires_grad_(), torch.eye(3)
    loss = losses(before, batches["target"], own).mean()
    loss = loss + LAMBDA * (c * losses(source_before, batches["source"], MEANINGS if shares_head else own)).mean()
    for start, end in ((before, target), (source_before, source)):
        slopes = torch.autograd.grad(loss, [*start.parameters()], retain_graph=True)
        stepped = [value - RATE * slope for value, slope in zip(start.parameters(), slopes, strict=True)]
        torch.testing.assert_close([*end.parameters()], stepped)
    v = torch.autograd.grad(losses(before, batches["validation"], own).mean(), [*before.parameters()])
    slopes = torch.autograd.grad(loss, [*before.parameters()], create_graph=True)
    change = -RATE * sum((slope * part).sum() for slope, part in zip(slopes, v, strict=True))
    torch.testing.assert_close(trainer.weights.hypergradient, torch.autograd.grad(change, c)[0], rtol=1e-8, atol=1e-14)


class Fixed(list):
    """A set that is always one batch."""

    def __init__(self, whole):
        super().__init__(whole.rows)
        self.batch = lambda *_: whole


def test_the_final_fit_is_weighted_ridge_regression_on_the_examples_that_name_a_disease():
    torch.manual_seed(0)
    network, batches = classifier(SmoothEncoder(7), "mean"), {"target": batch([1] * 12), "source": batch([1] * 9)}
    trainer, finder = pooled(network, network, batches), network.head.finder.weight.clone()
    trainer.batches = SimpleNamespace(streams={name: BatchStream(Fixed(one), 99, [0]) for name, one in batches.items()})
    FinalFit(passes=2, ridge=0.1)(trainer)

    with torch.no_grad():
        x, d = (torch.layer_norm(network.encoder(one.slices.double() / 255), [7]).numpy() for one in batches.values())
    own, outside = (one.labels.numpy() for one in batches.values())
    x, own = x[own != NORMAL], own[own != NORMAL]
    weights = np.r_[np.full(len(x), 1 / 12), (LAMBDA * trainer.weights.values.numpy() / 9)[outside < 2]]
    wanted = np.eye(2)[np.r_[own // 2, outside[outside < 2]]]
    ridge = Ridge(alpha=0.1 * x.var(axis=0).sum() * len(x) / 12).fit(np.r_[x, d[outside < 2]], wanted, weights)
    np.testing.assert_allclose(network.head.linear.weight.detach(), LOGITS_PER_UNIT * ridge.coef_, atol=1e-5)
    middle = np.mean([np.average(np.r_[x, d[outside < 2]], axis=0, weights=weights * one) for one in wanted.T], axis=0)
    np.testing.assert_allclose(network.head.linear(torch.tensor(middle)).detach(), 0, atol=1e-5)
    assert torch.equal(network.head.finder.weight, finder)
