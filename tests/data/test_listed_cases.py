import json

import pytest

from custom.data.listed_cases import labelled_set
from custom.errors import InputError


def listed(folder, *labels, classes=("COVID", "Normal")):
    for number, text in enumerate(labels):
        (folder / f"{number}.json").write_text(text, encoding="utf-8")
    entries = [{"image": f"/scans/{at}.nii", "label": str(folder / f"{at}.json")} for at in range(len(labels))]
    return json.loads(labelled_set(None, entries, folder, classes).read_bytes())["training"]


def test_labels_take_the_bundles_spelling_and_keep_their_patients(tmp_path):
    cases = listed(tmp_path, '\ufeff{"Label": "covid ", "patient": 0}', '{"label": "NORMAL"}', '{"label": "normal"}')
    assert [case["label"] for case in cases] == ["COVID", "Normal", "Normal"]
    assert cases[0]["patient"] == "0" and len({case["patient"] for case in cases}) == 3


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('{"label": "review"}', "1.nii is labelled 'review'"),
        ('{"label": "covid"}', "No scan is labelled 'Normal'"),
        ('{"class": "normal"}', "1.json is not a scan label"),
        ("\x1f\x8b", "1.json is not a scan label"),
        ("[]", "1.json is not a scan label"),
    ],
)
def test_a_wrong_label_is_named(second, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        listed(tmp_path, '{"label": "covid"}', second)
