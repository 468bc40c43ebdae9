import json

import numpy as np
import pytest
from PIL import Image

from custom.data.labels import read_labelled_set
from custom.errors import InputError


def pictures(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(list(name.encode())).integers(256, size=(8, 8), dtype="u1")).save(
            root / name
        )


def described(root):
    return [(case.name, case.label, case.patient, case.scan.slice_count) for case in read_labelled_set(root).cases]


def test_class_folders_give_labels_and_patients(tmp_path):
    pictures(tmp_path, *(f"{scan}/{n}.png" for scan in ("a/p1/s1", "a/p1/s2", "b/p2") for n in range(4)))
    assert described(tmp_path) == [("a/p1/s1", "a", "p1", 4), ("a/p1/s2", "a", "p1", 4), ("b/p2", "b", "p2", 4)]


def test_loose_pictures_and_short_folders_are_single_slices(tmp_path):
    pictures(tmp_path, *(f"a/{n}.png" for n in range(4)), "b/p/1.png", "b/p/2.png")
    expected = [(f"a/{n}.png", "a", "", 1) for n in range(4)] + [(f"b/p/{n}.png", "b", "p", 1) for n in (1, 2)]
    assert described(tmp_path) == expected


@pytest.mark.parametrize(
    "text",
    [
        "path,label,patient\nx/1.png,sick,p1\n2.png,well,p2\n",
        "\ufeffPath;Label;Patient\r\nx\\1.png;sick;p1\r\n;;\r\n2.png;well;p2",
        "My scans, 2024\n\n LABEL \tnotes\tpatient_id\tPATH\nsick\ta, b\tp1\t./x/1.png\n\nwell \t\tp2\t2.png\n",
        'sep=,\n"path", "label", "patient",\n"2.png", "well", "p2",\nx/1.png,sick,p1\nx/1.png,sick,p1\n',
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    pictures(tmp_path, "x/1.png", "2.png")
    (tmp_path / "Labels.csv").write_bytes(text.encode())
    assert described(tmp_path) == [("2.png", "well", "p2", 1), ("x/1.png", "sick", "p1", 1)]


def test_labels_that_differ_only_in_case_are_one_class(tmp_path):
    pictures(tmp_path, "1.png", "2.png", "3.png")
    (tmp_path / "labels.csv").write_text("path,label\n1.png,Covid\n2.png,COVID\n3.png,Covid\n")
    assert read_labelled_set(tmp_path).classes == ["Covid"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file,class\n1.png,a", "no header with the columns path and label"),
        (b"path,label\n1.png,", "line 2 has no label"),
        (b"path,label\n\nmissing.png,a", "line 3: missing.png does not exist"),
        (b"path,label\n1.png,a\n1.png,b", "line 2 and labels.csv line 3 list the same scan differently"),
        (b"path,label\n1.png,pneumonia, viral", "line 2 has more cells"),
        ("path,label\n1.png,a".encode("utf-16"), "not UTF-8"),
        (b"path,label,patient\n1.png,a,p\n2.png,a,", "line 3 has no patient"),
        (b"path,label\n1.png,#N/A", "line 2 holds the spreadsheet error"),
        (b"path,label\n", "lists no scans"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, content, message):
    pictures(tmp_path, "1.png")
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_labelled_set(tmp_path)


def test_accents_match_however_they_are_composed(tmp_path):
    pictures(tmp_path, "caf\u00e9.png")
    (tmp_path / "labels.csv").write_text("path,label\ncafe\u0301.png,a", encoding="utf-8")
    assert described(tmp_path) == [("caf\u00e9.png", "a", "", 1)]


def test_a_decathlon_datalist(tmp_path):
    pictures(tmp_path, "1.png", "2.png")
    datalist = {
        "labels": {"0": "well", "1": "sick"},
        "training": [{"image": "1.png", "label": 0, "patient": 6}],
        "validation": [{"image": "./2.png", "label": 1, "patient": 7}],
        "test": ["unlabelled.png"],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(datalist))
    assert described(tmp_path) == [("1.png", "well", "6", 1), ("2.png", "sick", "7", 1)]
    assert [case.split for case in read_labelled_set(tmp_path).cases] == ["training", "validation"]


def test_split_folders_are_not_taken_for_classes(tmp_path):
    pictures(tmp_path, "train/a/1.png", "test/a/2.png")
    with pytest.raises(InputError, match="splits, not classes"):
        read_labelled_set(tmp_path)
