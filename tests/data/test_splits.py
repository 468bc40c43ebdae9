from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from custom.data.labels import Case
from custom.data.patients import patient_numbers
from custom.data.scan import Scan
from custom.data.splits import split_by_patient, with_calibration_part
from custom.errors import InputError

SHARES = (0.7, 0.15, 0.15)


def case(label, patient, split="", tag=""):
    return Case(Scan(path=Path(), files=[], patient_key=tag), "", label, patient, split, where=f"row of {patient}")


def split(cases, seed=0):
    return split_by_patient(cases, patient_numbers(cases), SHARES, seed)


@pytest.mark.parametrize("seed", range(20))
def test_no_patient_straddles_and_every_class_is_shared_out(seed):
    generator = np.random.default_rng(seed)
    sizes = dict(zip("abc", generator.integers(3, 60, 3).tolist(), strict=True))
    cases = [case(k, f"{k}{n}") for k in sizes for n in range(sizes[k]) for _ in range(generator.integers(1, 5))]
    placed = {(case.label, case.patient, part) for case, part in zip(cases, split(cases, seed), strict=True)}
    assert len(placed) == sum(sizes.values())
    counts = Counter((label, part) for label, _, part in placed)
    for label, size in sizes.items():
        assert counts[label, "test"] == counts[label, "validation"] == max(1, round(0.15 * size))


def test_the_seed_decides_the_split():
    cases = [case("a", str(number)) for number in range(30)]
    assert split(cases, 0) == split(cases, 0) != split(cases, 1)


def test_a_patient_in_two_classes_stays_in_one_split():
    cases = [case(label, str(number)) for label in "ab" for number in range(10)]
    assert split(cases)[:10] == split(cases)[10:]


def test_a_given_split_is_kept_and_a_missing_part_comes_from_training():
    cases = [case("a", str(number), "Test" if number < 4 else "train") for number in range(14)]
    assert split(cases)[:4] == ["test"] * 4
    assert Counter(split(cases)[4:]) == {"train": 8, "validation": 2}


@pytest.mark.parametrize("twin", [case("a", "P0", "test"), case("a", "alias", "test", tag="0")])
def test_a_given_split_that_leaks_is_refused(twin):
    cases = [case("a", f"p{number}", "train", tag=str(number)) for number in range(8)]
    with pytest.raises(InputError, match=r"(?s)one patient in two splits.*row of p0 \(train\)"):
        split([*cases, twin])


def test_identical_pixels_link_patients_but_a_placeholder_tag_does_not():
    cases = [case("a", name, tag="anonymous") for name in "wxyz"]
    assert patient_numbers(cases) == [1, 2, 3, 4]
    assert patient_numbers(cases, ["same", "b", "same", "d"]) == [1, 2, 1, 3]


def test_a_patient_number_is_the_same_however_a_spreadsheet_writes_it():
    names = ["1700", "1700.0", "1.700E+03", "01700", "1,700", "170", "12345678901234567890", "12345678901234567891"]
    assert patient_numbers([case("a", name) for name in names]) == [1, 1, 1, 1, 1, 2, 3, 4]


@pytest.mark.parametrize(("sizes", "reserved"), [((30, 30), 0), ((45, 45), 20), ((300, 100), 60), ((200, 5), 0)])
def test_calibration_takes_whole_training_patients_and_only_where_they_can_be_spared(sizes, reserved):
    cases = [case(label, f"{label}{n}") for label, size in zip("ab", sizes, strict=True) for n in range(size)] * 2
    patients, before = patient_numbers(cases), split(cases)
    after = with_calibration_part(cases, patients, before, 0.15, seed=0)
    moves = Counter((old, new) for _, old, new in {*zip(patients, before, after, strict=True)} if old != new)
    assert moves == +Counter({("train", "calibration"): reserved}) and after[: sum(sizes)] == after[sum(sizes) :]
