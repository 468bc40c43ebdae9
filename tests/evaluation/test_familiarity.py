import numpy as np
import pytest
from sklearn.decomposition import PCA

from custom.evaluation.familiarity import TypicalFeatures


def test_distances_are_mahalanobis_under_scikit_learns_probabilistic_pca():
    generator = np.random.default_rng(0)
    scans = generator.normal(size=(205, 40)) @ generator.normal(size=(40, 40)) + 5
    typical = TypicalFeatures.from_text(TypicalFeatures.fit(scans[:200]).as_text())
    standard = (scans - typical.centre) / typical.spread
    precision = PCA(16).fit(standard[:200]).get_precision() * 200 / 199
    expected = np.sqrt(np.einsum("nd,de,ne->n", standard, precision, standard) / 40)
    assert typical.distances(scans) == pytest.approx(expected, rel=1e-3)
