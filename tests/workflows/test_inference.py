import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from custom.data.phantom_sets import dicom_slices, nifti_image, write_dicom
from custom.data.phantoms import chest_phantom
from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Scan
from custom.errors import InputError
from custom.evaluation.predictions import Prediction
from custom.handlers.journal import Journal
from tests.encodings import save_nifti
from tests.support import BUNDLE, REAL_CT, TINY, command, needs_real_ct, read_rows, run_command, run_config


@pytest.fixture
def export(phantom_sets, tmp_path):
    return shutil.copytree(phantom_sets["dataset_dir"] / "covid", tmp_path / "export")


@pytest.fixture
def infer(trusting_model, export, tmp_path, monkeypatch):
    """Runs inference into one output folder; returns its rows and the names of the scans that it decoded."""
    decoded, original = [], ScanPreprocessing.__call__

    def recording(self, scan, expect=None):
        decoded.append(scan.path.name)
        return original(self, scan, expect)

    def run(**flags):
        decoded.clear()
        defaults = {"dataset_dir": export, "checkpoint": trusting_model, "output_dir": tmp_path / "out"}
        run_config("inference", **{**defaults, **flags})
        return read_rows(tmp_path / "out/predictions.csv"), sorted(decoded)

    monkeypatch.setattr(ScanPreprocessing, "__call__", recording)
    return run


def test_a_rerun_scores_only_what_changed_and_never_writes_to_the_input(infer, export, tmp_path):
    before = {path: path.stat().st_ctime_ns for path in [export, *export.rglob("*")]}
    first, decoded = infer()
    assert len(first) == len(decoded) == 6
    assert before == {path: path.stat().st_ctime_ns for path in [export, *export.rglob("*")]}
    report = (tmp_path / "out/report.html").read_bytes()
    assert infer() == (first, []) and (tmp_path / "out/report.html").read_bytes() == report

    (export / "covid-0-01.nii.gz").rename(export / "covid-0-03.nii.gz")
    (export / "covid-0-00/0010.dcm").unlink()
    rows, decoded = infer()
    assert decoded == ["covid-0-00", "covid-0-03.nii.gz"]
    assert [row["status"] for row in rows] == ["review", "ok", "ok", "ok", "ok"]
    assert rows[2]["p_covid"] == first[1]["p_covid"] != first[3]["p_covid"]


def test_another_model_or_setting_starts_afresh_and_keeps_the_earlier_table(infer, phantom_sets, tmp_path):
    run_config("train", **{**TINY, "seed": 1}, dataset_dir=phantom_sets["dataset_dir"], output_dir=tmp_path / "other")
    first, _ = infer()
    rows, decoded = infer(checkpoint=tmp_path / "other/model.pt")
    assert len(decoded) == 6 and all(new["p_covid"] != old["p_covid"] for new, old in zip(rows, first, strict=True))
    assert [read_rows(file) for file in tmp_path.glob("out/earlier/*/predictions.csv")] == [first]
    assert infer()[0] == first


def test_the_unsampled_gap_is_reported_and_all_slices_closes_it(infer, export):
    shutil.rmtree(export)
    phantom = chest_phantom("normal", np.random.default_rng(0), slices=40)
    save_nifti(nifti_image(phantom.voxels[8:-7], phantom.spacing), export)  # 25 slices of 8 mm, all with lung
    columns = ("slices", "slices_scored", "largest_gap_slices", "largest_gap_mm")
    assert [infer(slices=4)[0][0][column] for column in columns] == ["25", "4", "7", "56.0"]
    assert [infer(slices="all")[0][0][column] for column in columns] == ["25", "25", "0", "0.0"]


def test_the_report_can_be_switched_off_and_on_again(infer, tmp_path):
    infer(report=False)
    assert not (tmp_path / "out/report.html").exists()
    infer()
    assert (tmp_path / "out/report.html").read_text().count("<figure>") == 6


def test_one_bad_scan_does_not_stop_the_rest(infer, export, monkeypatch):
    (export / "covid-0-01.nii.gz").write_bytes((export / "covid-0-01.nii.gz").read_bytes()[:9000])
    monkeypatch.setattr("custom.data.formats.dicom_volume.DicomScan._open", lambda self: 1 / 0)
    rows, _ = infer()
    assert [row["status"] for row in rows] == ["failed", "failed", "failed", "ok", "failed", "ok"]
    assert all(bool(row["prediction"]) == bool(row["p_covid"]) == (row["status"] == "ok") for row in rows)


def test_series_of_one_study_that_disagree_are_both_review_as_soon_as_it_is_known(tmp_path):
    studies = {"a": "1", "b": "2", "c": "1", "d": "2", "e": "", "f": ""}
    scans = [Scan(path=tmp_path / name, files=[name], study_uid=study) for name, study in studies.items()]
    journal = Journal(tmp_path / "j/store", tmp_path / "table.csv", scans, "xy", tmp_path, with_evidence=False)
    for scan, label in zip(scans, "xxyxxy", strict=True):
        journal.record(Prediction(scan, "ok", "", label, [0.5, 0.5]))
    rows = read_rows(tmp_path / "table.csv")
    assert [row["status"] for row in rows] == ["review", "ok", "review", "ok", "ok", "ok"]
    assert rows[0]["reason"] == "the series of this study disagree: x, y"


def test_hostile_names_stay_text(infer, export, tmp_path):
    shutil.rmtree(export)
    phantom = chest_phantom("normal", np.random.default_rng(0))
    names = ["=1+1", '<img src=x onerror="alert(1)">', 'a,"b"\nc', os.fsdecode(b"caf\xe9")]
    for number, name in enumerate(names):
        datasets = dicom_slices(phantom.voxels, phantom.spacing, str(number))
        for dataset in datasets:
            dataset.SeriesDescription, dataset.PatientName = "@SUM(A1)</script><script>", "Zebediah"
        write_dicom(export / name, datasets)
    rows, _ = infer()
    assert {row["path"] for row in rows} == {"'=1+1", *names[1:3], "caf\\udce9"}
    assert {(row["status"], row["series_description"][:2]) for row in rows} == {("ok", "'@")}
    page = (tmp_path / "out/report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page and page.count("<script>") == 1
    assert not any(b"Zebediah" in file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())


def test_nothing_to_report_and_a_training_folder_as_output_are_errors(infer, tiny_run, tmp_path):
    (tmp_path / "empty").mkdir()
    done = run_command(
        "inference", dataset_dir=tmp_path / "empty", checkpoint=tiny_run / "model.pt", output_dir=tmp_path / "o"
    )
    assert done.returncode == 1 and "holds no DICOM, NIfTI or slice images" in done.stderr
    with pytest.raises(InputError, match="results of a training run"):
        infer(output_dir=tiny_run)


@pytest.mark.slow
def test_a_killed_run_and_a_rerun_give_the_rows_of_an_unbroken_one(infer, export, trusting_model, tmp_path):
    for number in range(150):
        shutil.copy(export / f"covid-0-0{(1, 3, 5)[number % 3]}.nii.gz", export / f"copy {number}.nii.gz")
    flags = {"dataset_dir": export, "checkpoint": trusting_model, "output_dir": tmp_path / "broken"}
    table = tmp_path / "broken/predictions.csv"
    with subprocess.Popen(command("inference", **flags), cwd=BUNDLE) as process:
        while process.poll() is None and not (table.exists() and len(read_rows(table)) >= 10):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 10 <= len(read_rows(table)) < 156
    assert "Continuing" in run_command("inference", **flags).stdout
    assert read_rows(table) == infer()[0]


EXPECTED = [
    ("COVID-CT-MD-P002", "ok", ""),
    ("LIDC-IDRI-0001", "ok", ""),
    ("Lung_Dx-A0002", "ok", ""),
    ("Lung_Dx-A0002", "ok", ""),
    ("enhanced", "skipped", "perfusion"),
    ("head-tilted", "skipped", "a head"),
    ("nifti/abdomen", "skipped", "an abdomen (only the lung bases"),
    ("nifti/chest_crop", "review", "partly covered"),
    ("png-stack", "ok", ""),
    ("scout-and-dose/S1000", "skipped", "scout"),
    ("scout-and-dose/S4010", "skipped", "dose screen"),
]


@needs_real_ct
def test_a_real_hospital_folder(real_model, tmp_path):
    run_config("inference", dataset_dir=REAL_CT / "hospital", checkpoint=real_model, output_dir=tmp_path)
    for row, (path, status, reason) in zip(read_rows(tmp_path / "predictions.csv"), EXPECTED, strict=True):
        assert row["path"].startswith(path) and reason in row["reason"]
        assert row["status"] == status or "disagree" in row["reason"]
        assert bool(row["prediction"]) == (status != "skipped")


def test_inspect_lists_every_item_with_no_model(export):
    (export / "\x1b[2Jbroken.nii").touch()
    done = subprocess.run(
        [Path(sys.executable).with_name("pneumonia-ct"), "inspect", export], capture_output=True, text=True
    )
    assert done.stdout.endswith("6 would be scored (0 of them for review), 0 skipped, 1 unreadable.\n"), done.stderr
    assert "\\x1b[2Jbroken.nii cannot be read (it is empty)" in done.stdout and "\x1b" not in done.stdout
