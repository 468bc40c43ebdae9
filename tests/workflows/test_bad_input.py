import shutil

import pytest

from custom.errors import InputError
from custom.workflows.command_line import check_flags
from custom.workflows.folders import claim
from tests.support import BUNDLE, TINY, run_command, run_config


def test_a_mistyped_flag_stops_the_command_with_one_line(tmp_path):
    done = run_command("train", epoch=3, output_dir=tmp_path / "out")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.strip().endswith("Error: There is no setting --epoch. Did you mean --epochs?")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flag", ["--datset-dir=x", "-sead", "--netwrk_def#dropout", "--tracking"])
def test_flags_are_checked_however_they_are_written(flag):
    good = [f"--config_file=['{BUNDLE}/configs/train.json']", "--dataset-dir", "x", "--network_def#dropout", "-1"]
    check_flags(good)
    with pytest.raises(InputError):
        check_flags([*good, flag, "1"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dataset_dir": "/no/such/folder"}, "--dataset_dir /no/such/folder does not exist"),
        ({"source_dir": None, "method": "cdrs"}, "needs outside images"),
        ({"dataset_dir": None}, "--source_dir needs --dataset_dir"),
        ({"preset": "smal"}, "Choose from: full, small"),
        ({"method": "CDRS2"}, "Choose from: nosrc, pooled, screened"),
        ({"epochs": 0}, "--epochs 0"),
        ({"mixed_precision": "perhaps"}, "--mixed_precision 'perhaps'"),
        ({"device": "cuda:99"}, "not available"),
        ({"backbone": "resnet5"}, "no model called 'resnet5'"),
        ({"encoder": "missing.pth"}, "missing.pth do not exist"),
        ({"normal_class": "well"}, "Choose from: covid, normal, pneumonia"),
    ],
)
def test_bad_settings_stop_before_training(phantom_sets, tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        run_config("train", **{**TINY, **phantom_sets, **flags}, output_dir=tmp_path)
    assert not (tmp_path / "mlflow").exists()


def cut_in_half(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def keep_two_patients(folder):
    for patient in sorted(folder.iterdir())[2:]:
        shutil.rmtree(patient) if patient.is_dir() else patient.unlink()


@pytest.mark.parametrize(
    ("spoil", "path", "message"),
    [
        (cut_in_half, "covid/covid-0-00/0001.dcm", "covid/covid-0-00: 0001.dcm cannot be read"),
        (cut_in_half, "covid/covid-0-01.nii.gz", "covid-0-01.nii.gz cannot be read"),
        (keep_two_patients, "normal", "'normal' has 2 patient"),
    ],
)
def test_bad_data_stops_before_training(phantom_sets, tmp_path, spoil, path, message):
    spoil(shutil.copytree(phantom_sets["dataset_dir"], tmp_path / "data") / path)
    with pytest.raises(InputError, match=message):
        run_config("train", **TINY, dataset_dir=tmp_path / "data", output_dir=tmp_path / "out")
    assert not (tmp_path / "out/mlflow").exists()


def test_a_source_of_one_class_is_refused_with_the_reason(phantom_sets, tmp_path):
    shutil.copytree(phantom_sets["dataset_dir"] / "covid", tmp_path / "source/covid")
    with pytest.raises(InputError, match=r"one class.*nothing to learn"):
        run_config("train", **{**TINY, **phantom_sets, "source_dir": tmp_path / "source"}, output_dir=tmp_path / "out")


def test_a_source_with_a_folder_per_patient_is_refused(phantom_sets, tmp_path):
    for patient in ("covid-0-00", "covid-0-02"):
        shutil.copytree(phantom_sets["dataset_dir"] / "covid" / patient, tmp_path / "source" / patient)
    with pytest.raises(InputError, match="classes, not patients"):
        run_config("train", **{**TINY, **phantom_sets, "source_dir": tmp_path / "source"}, output_dir=tmp_path / "out")


def test_output_never_goes_into_the_input_or_another_runs_folder(phantom_sets, tmp_path):
    with pytest.raises(InputError, match="never written to"):
        run_config("train", **TINY, **phantom_sets, output_dir=phantom_sets["dataset_dir"] / "out")
    with claim(tmp_path), pytest.raises(InputError, match="Another run"):
        run_config("train", **TINY, **phantom_sets, output_dir=tmp_path)


@pytest.mark.parametrize("config", ["evaluate", "inference"])
def test_a_missing_checkpoint_is_named(config, phantom_sets, tmp_path):
    with pytest.raises(InputError, match=r"no model at .*models/model\.pt"):
        run_config(config, bundle_root=tmp_path, dataset_dir=phantom_sets["dataset_dir"])


def test_evaluation_refuses_labels_that_the_model_lacks(tiny_run, phantom_sets, tmp_path):
    shutil.copytree(phantom_sets["dataset_dir"] / "covid", tmp_path / "data/flu")
    with pytest.raises(InputError, match="no class 'flu'"):
        run_config(
            "evaluate", dataset_dir=tmp_path / "data", checkpoint=tiny_run / "model.pt", output_dir=tmp_path / "o"
        )
