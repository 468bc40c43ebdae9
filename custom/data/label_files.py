"""Read labels.csv and Decathlon-style datalists."""

import csv
import io
import json
import re
import unicodedata
from decimal import Context, Decimal, DecimalException
from pathlib import Path
from typing import NamedTuple

from custom.errors import InputError

SPLIT_NAMES = {
    "calibration": "calibration",
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
COLUMN_NAMES = {"patient_id": "patient", "patient id": "patient", "patientid": "patient"}
DATALIST_KEYS = ("image", "label", "patient")
THOUSANDS_MARK = re.compile(r"(?<=\d)[ ,.](?=\d{3}(?![\de]))")
SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
SEPARATORS = ",;\t|"
MAX_BYTES = 100_000_000


class LabelRow(NamedTuple):
    where: str
    path: str
    label: str
    patient: str
    split: str


def plain_form(name: str) -> str:
    """What stays the same however a label, patient or split is typed, or a spreadsheet saves it."""
    text = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
    try:
        return str(Decimal(THOUSANDS_MARK.sub("", text)).normalize(Context(prec=64)))
    except DecimalException:
        return text


def read_label_file(file: Path) -> list[LabelRow]:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is larger than {MAX_BYTES // 10**6} MB, the limit for a list of labels.")
    try:
        text = file.read_text(encoding="utf-8-sig")
        rows = _datalist_rows(text, file.name) if file.suffix.lower() == ".json" else _table_rows(text, file.name)
    except UnicodeDecodeError as error:
        raise InputError(f'{file} is not UTF-8 text. Save it again as "CSV UTF-8".') from error
    except (csv.Error, json.JSONDecodeError) as error:
        raise InputError(f"{file} is malformed: {error}.") from error
    if not rows:
        raise InputError(f"{file} lists no scans. Add an entry with a path and a label for each.")
    for row in rows:
        if not row.path or not row.label:
            raise InputError(f"{row.where} has no {'label' if row.path else 'path'}. Fill it in or remove the entry.")
        if broken := next(filter(SPREADSHEET_ERROR.fullmatch, (row.label, row.patient)), None):
            raise InputError(f"{row.where} holds the spreadsheet error {broken}. Put the value there.")
    unnamed = [row for row in rows if not row.patient]
    if 0 < len(unnamed) < len(rows):
        raise InputError(
            f"{unnamed[0].where} has no patient, but other entries do. Fill it in, so that no split leaks."
        )
    return rows


def _table_rows(text: str, name: str) -> list[LabelRow]:
    """The header is the first line that has `path` and `label` under some separator."""
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        header = next((names for names in map(_column_names, reader) if {"path", "label"} <= set(names)), None)
        if header is not None:
            break
    else:
        raise InputError(f"{name} has no header with the columns path and label. Add the line: path,label,patient")
    if repeated := [column for column in LabelRow._fields[1:] if header.count(column) > 1]:
        raise InputError(f"{name} has two columns called {repeated[0]}. Remove one.")
    rows = []
    for cells in reader:
        where, cells = f"{name} line {reader.line_num}", [cell.strip() for cell in cells]
        if any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Put quotes around a cell with {separator!r}.")
        if any(cells) and _column_names(cells) != header:
            values = dict(zip(header, cells, strict=False))
            rows.append(LabelRow(where, *(values.get(column, "") for column in LabelRow._fields[1:])))
    return rows


def _column_names(cells: list[str]) -> list[str]:
    return [COLUMN_NAMES.get(name, name) for name in (cell.strip().casefold() for cell in cells)]


def _datalist_rows(text: str, name: str) -> list[LabelRow]:
    datalist = json.loads(text)
    if not isinstance(datalist, dict):
        raise InputError(f'{name} must be an object such as {{"training": [{{"image": ..., "label": ...}}]}}.')
    class_names = datalist["labels"] if isinstance(datalist.get("labels"), dict) else {}
    rows = []
    for section, entries in datalist.items():
        split = SPLIT_NAMES.get(section.casefold())
        for number, entry in enumerate(entries if split and isinstance(entries, list) else [], 1):
            values = entry if isinstance(entry, dict) else {"image": entry}
            if split == "test" and "label" not in values:
                continue  # Decathlon test lists are unlabelled
            path, label, patient = ("" if values.get(key) is None else str(values[key]) for key in DATALIST_KEYS)
            where = f"{name} {section} entry {number}"
            rows.append(LabelRow(where, path, str(class_names.get(label, label)), patient, section))
    return rows
