import pytest
import torch
from easyfsl.methods import PrototypicalNetworks
from sklearn.linear_model import LogisticRegression

from custom.networks import ScanClassifier, SliceEncoder
from custom.networks.fast_form import FastEncoder
from custom.networks.few_shot_heads import RADIUS, LinearHead, PrototypeHead, embedded
from tests.support import logits_of


def easyfsl_scores(support, labels, queries):
    theirs = PrototypicalNetworks(feature_centering=support.mean(dim=0), feature_normalization=2)
    theirs.process_support_set(support, labels)
    return RADIUS * theirs(queries)


def test_prototype_scores_of_scans_equal_easyfsls():
    torch.manual_seed(0)
    support, labels, slices = torch.randn(12, 20) + 3, torch.arange(12) % 3, torch.randn(9, 20) + 3
    head = PrototypeHead(20, 3)
    head.fit(support, labels)
    scans = torch.stack([scan.mean(dim=0) for scan in slices.split([1, 5, 3])])
    torch.testing.assert_close(head(slices, torch.tensor([1, 5, 3])), easyfsl_scores(support, labels, scans))


def test_the_loss_and_gradient_of_a_two_way_episode_among_five_classes_equal_easyfsls():
    torch.manual_seed(0)
    scans, ways = torch.randn(14, 20, requires_grad=True), torch.arange(14) % 2
    found = PrototypeHead(20, 5).episode_loss(scans, torch.tensor([1, 4])[ways], support_size=6)
    expected = torch.nn.functional.cross_entropy(easyfsl_scores(scans[:6], ways[:6], scans[6:]), ways[6:])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, scans), torch.autograd.grad(expected, scans))


def test_a_query_that_equals_its_prototype_has_a_finite_gradient():
    scans = torch.eye(2).repeat(2, 1).requires_grad_()
    PrototypeHead(2, 2).episode_loss(scans, torch.tensor([0, 1, 0, 1]), support_size=2).backward()
    assert scans.grad.isfinite().all()


@pytest.mark.parametrize("classes", [2, 3])
def test_the_linear_head_gives_scikit_learns_probabilities(classes):
    torch.manual_seed(0)
    scans, labels, head = torch.randn(18, 8), torch.arange(18) % classes, LinearHead(8, classes)
    head.fit(scans, labels)
    inputs = embedded(scans, scans.mean(dim=0))
    expected = LogisticRegression(alpha=20).fit(inputs, labels).predict_proba(inputs)
    assert head.scores(scans).softmax(dim=1).detach().numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("backbone", ["resnet152", "densenet161", "vgg16"])
def test_the_papers_other_encoders_classify_in_both_forms(backbone):
    encoder = SliceEncoder(backbone, pretrained=False)
    network, slices = ScanClassifier(encoder, 2, few_shot_head="prototypes"), torch.randint(256, (2, 1, 32, 32))
    with torch.no_grad():
        network.eval().head.fit(encoder(slices / 255), torch.arange(2))
        fast = network.head(encoder.pool(FastEncoder(encoder, bfloat16=False)(slices)), torch.tensor([1, 1]))
        assert (
            logits_of(network, *slices[:, None] / 255).argmax(dim=1).tolist() == fast.argmax(dim=1).tolist() == [0, 1]
        )
