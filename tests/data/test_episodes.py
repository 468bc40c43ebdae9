import numpy as np
import pytest

from custom.data.episodes import LabelledPool
from custom.data.splits import patient_folds


def mixed_set(seed):
    """Some patients have several cases, and some of those are in two classes."""
    generator = np.random.default_rng(seed)
    patients = generator.integers(30, size=90)
    return np.where(generator.random(90) < 0.1, generator.integers(3, size=90), patients % 3), patients, generator


@pytest.mark.parametrize("seed", range(10))
def test_episodes_stay_in_the_pool_and_never_share_a_patient_between_support_and_queries(seed):
    labels, patients, generator = mixed_set(seed)
    pool = LabelledPool(range(10, 90), labels, patients)
    for _ in range(20):
        support, queries = pool.episode(2, 3, 4, generator)
        assert sorted(np.bincount(labels[support], minlength=3)) == [0, 3, 3]
        assert queries and set(labels[queries]) <= set(labels[support]) and np.bincount(labels[queries]).max() <= 4
        assert not set(patients[support]) & set(patients[queries])
        assert min(support + queries) >= 10 and len({*support, *queries}) == len(support + queries)


def test_a_support_set_takes_a_second_case_of_a_patient_only_when_patients_run_out():
    labels, patients = np.array([0] * 9 + [1] * 6), np.array([0] * 7 + [1, 2] + [3, 4, 5, 6, 7, 8])
    for seed in range(10):
        support = LabelledPool(range(15), labels, patients).support(4, np.random.default_rng(seed))
        assert np.bincount(labels[support]).tolist() == [4, 4] and len(set(patients[support])) == 3 + 4


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_patients_whole_are_even_and_leave_out_the_untestable(seed):
    labels, patients, _ = mixed_set(seed)
    folds = patient_folds(labels, patients, patients >= 5, 4, seed)
    assert len({*zip(patients, folds, strict=True)}) == len(set(patients)) and ((folds < 0) == (patients < 5)).all()
    assert np.ptp([len(set(patients[folds == fold])) for fold in range(4)]) <= 1
    assert all(set(labels[folds == fold]) == {0, 1, 2} for fold in range(4))
