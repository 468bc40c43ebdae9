import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize, scale

from custom.evaluation.label_agreement import LOCALITY, RIDGE, chance_of_right_label, cleanlab_verdict, left_out_votes


def clusters(count, flipped_share, classes=3):
    generator = np.random.default_rng(0)
    truth, flipped = np.arange(count) % classes, generator.random(count) < flipped_share
    features = generator.normal(size=(classes, 20))[truth] + generator.normal(size=(count, 20))
    labels = (truth + flipped * generator.integers(1, classes, count)) % classes
    return torch.tensor(features).float(), torch.tensor(labels), flipped


def test_the_votes_are_those_of_refitting_without_each_image():
    features, labels, _ = clusters(30, 0.2)
    given, model = np.eye(3)[labels], KernelRidge(alpha=RIDGE, kernel="rbf", gamma=LOCALITY / 2)
    expected = cross_val_predict(model, normalize(scale(features.double())), given - given.mean(0), cv=LeaveOneOut())
    np.testing.assert_allclose(left_out_votes(features, labels), expected, atol=1e-5)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("share", [0, 0.1, 0.3])
def test_flipped_labels_get_a_low_chance_and_no_others_do(share, classes):
    features, labels, flipped = clusters(300, share, classes)
    assert ((chance_of_right_label(features, labels).numpy() < 0.5) == flipped).mean() > 0.95


@pytest.mark.parametrize("rare_share", [0.5, 0.1])
def test_labels_that_have_nothing_to_do_with_the_pictures_get_no_weight(rare_share):
    labels = torch.tensor(np.random.default_rng(1).random(300) < rare_share).long()
    assert not chance_of_right_label(clusters(300, 0)[0], labels).any()


def test_cleanlab_is_given_what_it_needs_to_find_them_too():
    features, labels, flipped = clusters(300, 0.2)
    kept, quality = cleanlab_verdict(features, labels)
    assert roc_auc_score(~flipped, quality) > 0.97 and (kept.numpy() != flipped).mean() > 0.9
