import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from custom.data.phantom_sets import write_phantom_scans
from custom.errors import InputError
from custom.evaluation.shortcuts import find_shortcuts
from custom.workflows.inspection import inspect_folder
from tests.support import REAL_CT, TINY, needs_real_ct, read_rows, run_config


def test_sound_phantoms_pass_quietly(phantom_sets, tmp_path, capsys):
    write_phantom_scans(tmp_path, patients_per_class=15, seed=3)
    inspect_folder(tmp_path, "volumes", phantom_sets["source_dir"])
    assert capsys.readouterr().out.endswith("Audit: no duplicates and no shortcuts found.\n")


def test_a_feature_that_only_tells_patients_apart_is_no_shortcut():
    generator, patients = np.random.default_rng(0), np.arange(40).repeat(8)
    own, labels = generator.normal(size=40)[patients], patients % 2
    features = [{"patient": [value], "class": [value + 3 * label]} for value, label in zip(own, labels, strict=True)]
    assert [one.found for one in find_shortcuts(features, labels, patients)] == [False, True]


def test_inspect_lists_the_scans_before_it_refuses_their_labels(phantom_sets, tmp_path, capsys):
    shutil.copy(min(phantom_sets["source_dir"].glob("*.png")), tmp_path / "one.png")
    (tmp_path / "labels.csv").write_text("path,label\nother.png,covid\n")
    with pytest.raises(InputError, match=r"other\.png"):
        inspect_folder(tmp_path, "slices")
    assert "one.png" in capsys.readouterr().out


def test_inspect_finds_a_planted_window_and_a_picture_under_both_labels(phantom_sets, tmp_path):
    for row in read_rows(phantom_sets["source_dir"] / "labels.csv"):
        (tmp_path / row["label"]).mkdir(exist_ok=True)
        image = Image.open(phantom_sets["source_dir"] / row["path"])
        image.point(lambda grey, dim=row["label"] == "covid": grey - 40 * dim).save(
            tmp_path / row["label"] / row["path"]
        )
    shutil.copy(tmp_path / "covid/000.png", tmp_path / "normal/copy.png")
    command = [Path(sys.executable).with_name("pneumonia-ct"), "inspect", tmp_path]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert said.count("alone predicts") == 1 and "the display window alone predicts" in said
    assert "1 pair(s)" in said and "covid/000.png and normal/copy.png: different labels" in said


def test_duplicates_straddle_neither_a_given_split_nor_source_and_test(phantom_sets, tmp_path):
    data, source = (shutil.copytree(phantom_sets["source_dir"], tmp_path / name) for name in ("data", "source"))
    Image.open(data / "000.png").save(data / "copy.jpg", quality=95)
    rows = [f"{number:03d}.png,{'ab'[number % 2]},{'test' if number >= 10 else 'train'}" for number in range(14)]
    (data / "labels.csv").write_text("\n".join(["path,label,split", *rows, "copy.jpg,a,test"]))
    run_config("train", **TINY, dataset_dir=data, source_dir=source, output_dir=tmp_path / "out")
    splits = {row["path"]: row["split"] for row in read_rows(tmp_path / "out/split.csv")}
    assert splits["copy.jpg"] == splits["000.png"] != "test"
    weighted = {row["path"] for row in read_rows(tmp_path / "out/source_weights.csv")}
    assert weighted == {f"{n:03d}.png" for n in range(20) if splits.get(f"{n:03d}.png", "train") == "train"}
    assert "different splits" in (tmp_path / "out/report.html").read_text()


@needs_real_ct
@pytest.mark.parametrize(
    ("folder", "findings"),
    [
        ("cc-ccii-128", ["the display window alone predicts"]),
        ("covid-ct", [f"p5-{29 + 2 * n}.png and CT_NonCOVID/71%{n}.jpg: different labels" for n in range(2)]),
    ],
)
def test_the_known_faults_of_the_public_sets(folder, findings, capsys):
    inspect_folder(REAL_CT / folder, "volumes")
    said = capsys.readouterr().out
    assert all(finding in said for finding in findings)
