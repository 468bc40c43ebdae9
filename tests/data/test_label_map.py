import pytest

from custom.data.label_map import label_meanings, unusable
from custom.errors import InputError

SOURCE, TARGET = ["COVID", "NonCOVID", "normal", "other"], ["CP", "NCP", "Normal"]


def test_equal_names_map_by_themselves_in_any_letter_case_and_an_unknown_class_may_be_anything():
    meanings = label_meanings(SOURCE, TARGET, {"covid": ["ncp"], "NonCOVID": ["CP", "NORMAL"]})
    assert meanings.int().tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 1], [1, 1, 1]]
    assert unusable(SOURCE, meanings) == ["other"]


def test_one_known_class_alone_is_of_no_use():
    assert unusable(SOURCE, label_meanings(SOURCE, TARGET, {})) == SOURCE
    assert unusable(SOURCE, label_meanings(SOURCE, TARGET, {"other": ["Normal"]})) == SOURCE


def test_the_map_overrides_an_equal_name():
    assert label_meanings(["CP", "NCP"], TARGET, {"CP": ["NCP"]}).int().tolist() == [[0, 1, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("label_map", "cause"),
    [
        ({"COVID-19": ["NCP"]}, "'COVID-19', which is no source class. Choose from: COVID, NonCOVID"),
        ({"COVID": ["covid"]}, "'covid', which is no target class. Choose from: CP, NCP, Normal"),
        ({"COVID": ["NCP"], "covid": ["CP"]}, "twice"),
    ],
)
def test_a_wrong_name_is_refused_with_the_choices(label_map, cause):
    with pytest.raises(InputError, match=cause):
        label_meanings(SOURCE, TARGET, label_map)
