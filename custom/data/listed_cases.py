"""Cases that a program lists in the config, as MONAI Label does with those of its datastore."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from custom.data.label_files import plain_form
from custom.errors import InputError
from custom.files import write_json
from custom.paths import as_path

MAX_LABEL_BYTES = 1_000_000


def labelled_set(
    dataset_dir: Any, entries: Sequence[dict[str, Any]], bundle_root: Any, classes: Sequence[str] | None
) -> Any:
    """`dataset_dir`, or a datalist of `entries` if there are any. It is split by patient, like any other.

    Args:
        entries: each has an `image`, and a `label` that is a class or the path of a JSON file that names one.
        classes: those that the labels must cover, and keep to.
    """
    if not entries:
        return dataset_dir
    if dataset_dir is not None:
        raise InputError("The config lists cases, and --dataset_dir is given too. Give one or the other.")
    cases = [_case(entry) for entry in entries]
    if classes is not None:
        _keep_to(classes, cases)
    write_json(
        datalist := as_path("bundle_root", bundle_root) / "runs" / "listed" / "datalist.json", {"training": cases}
    )
    return datalist


def _case(entry: dict[str, Any]) -> dict[str, str]:
    image, label = as_path("image", entry["image"]), Path(str(entry["label"]))
    facts = _read_label(label) if label.is_absolute() or label.suffix.lower() == ".json" else entry
    patient = image if facts.get("patient") in (None, "") else facts["patient"]
    return {"image": str(image), "label": str(facts["label"]), "patient": str(patient)}


def _read_label(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            facts = {key.casefold(): value for key, value in json.loads(stream.read(MAX_LABEL_BYTES)).items()}
        return facts | {"label": facts["label"]}
    except (ValueError, AttributeError, KeyError) as error:
        raise InputError(f'{file} is not a scan label. Save JSON such as {{"label": "normal"}} there.') from error


def _keep_to(classes: Sequence[str], cases: list[dict[str, str]]) -> None:
    spelling, known = {plain_form(name): name for name in classes}, ", ".join(classes)
    for case in cases:
        if plain_form(case["label"]) not in spelling:
            raise InputError(f"{case['image']} is labelled {case['label']!r}. This bundle's classes are: {known}.")
        case["label"] = spelling[plain_form(case["label"])]
    if missing := sorted(set(classes) - {case["label"] for case in cases}):
        raise InputError(f"No scan is labelled {missing[0]!r}. Label three or more of each class: {known}.")
