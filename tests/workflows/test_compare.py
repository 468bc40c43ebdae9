import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

from custom.cli import compare
from custom.data.phantom_sets import write_phantom_scans
from custom.errors import InputError
from tests.support import TINY, read_rows, runs_in

QUICK = {**TINY, "epochs": 1, "report": False}


def paths_in(run, split):
    return {row["path"] for row in read_rows(run / "split.csv") if row["split"] == split}


def written(output):
    return {file.parent: file.stat().st_mtime_ns for file in output.glob("*/*/*/model.pt")}


@pytest.fixture(scope="module")
def swept(phantom_sets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    write_phantom_scans(folder / "target", patients_per_class=8, seed=3)
    flags = {**QUICK, "dataset_dir": folder / "target", "source_dir": phantom_sets["source_dir"], "split": "[2,1,1]"}
    flags |= {"methods": "nosrc,cdrs", "seeds": "0,1", "sweep": "{transfer_weight: [0.01, 10]}"}
    start = [Path(sys.executable).with_name("pneumonia-ct"), "compare", "--output_dir", folder / "out"]
    done = subprocess.run(
        start + [f"--{name}={value}" for name, value in flags.items()], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Phantom results. Mean macro-F1" in done.stdout, done.stderr
    return folder / "out"


@pytest.mark.slow
def test_the_table_holds_what_the_runs_predicted(swept):
    table = {(row["method"], row["class"], row["score"]): row for row in read_rows(swept / "comparison.csv")}
    for method in ("nosrc", "cdrs"):
        runs = [read_rows(swept / "runs" / method / seed / "predictions.csv") for seed in ("seed0", "seed1")]
        answers = [([row["path"].split("/")[0] for row in rows], [row["prediction"] for row in rows]) for rows in runs]
        by_class = np.array([f1_score(*pair, average=None) for pair in answers])
        assert float(table[method, "", "f1"]["mean"]) == pytest.approx(by_class.mean())
        assert float(table[method, "normal", "f1"]["sd"]) == pytest.approx(by_class[:, 1].std(ddof=1))
    assert "These are phantom results" in (swept / "comparison.html").read_text()


@pytest.mark.slow
def test_settings_are_chosen_on_one_half_of_the_validation_patients_and_never_on_the_test_patients(swept):
    assert not (swept / "sweep/nosrc").exists()  # λ means nothing to it
    for seed in ("seed0", "seed1"):
        final, trials = swept / "runs/cdrs" / seed, list(swept.glob(f"sweep/cdrs/{seed}-*"))
        assert len(trials) == 2 and paths_in(final, "test") == paths_in(swept / "runs/nosrc" / seed, "test")
        for trial in trials:
            learned_from, scored = (
                paths_in(trial, "validation"),
                {row["path"] for row in read_rows(trial / "predictions.csv")},
            )
            assert len(learned_from) == len(scored) == 3 and learned_from | scored == paths_in(final, "validation")
            assert paths_in(trial, "train") == paths_in(final, "train")
        rows = [row for row in read_rows(swept / "sweep.csv") if row["run"] == seed]
        (chosen,) = [row for row in rows if row["chosen"] == "True"]
        assert chosen == max(rows, key=lambda row: (float(row["macro_f1"]), float(row["auc"])))
        assert json.loads(chosen["settings"]).items() <= json.loads((final / "settings.json").read_text()).items()


@pytest.mark.slow
def test_the_runs_are_nested_in_one_mlflow_run(swept):
    _, runs = runs_in(swept)
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert [run.data.tags.get("mlflow.parentRunId") for run in runs].count(parent.info.run_id) == 8
    assert {run.info.status for run in runs} == {"FINISHED"} and "macro_f1/cdrs" in parent.data.metrics


@pytest.mark.slow
def test_folds_test_each_scan_once_and_a_rerun_trains_only_what_is_missing_or_changed(phantom_sets, tmp_path):
    data, output = shutil.copytree(phantom_sets["dataset_dir"], tmp_path / "data"), tmp_path / "out"
    compare(str(data), str(output), folds=2, **QUICK)
    first = written(output)
    tested = [path for run in first for path in paths_in(run, "test")]
    assert len(tested) == len(set(tested)) == 18
    shutil.rmtree(lost := output / "runs/nosrc/seed0-fold1")
    compare(
        str(data), str(output), folds=2, methods="nosrc", workers=0, source_dir=str(phantom_sets["source_dir"]), **QUICK
    )
    second = written(output)
    assert [run for run in first if second[run] != first[run]] == [lost]
    (data / "covid/covid-0-01.nii.gz").rename(data / "normal/covid-0-01.nii.gz")
    compare(str(data), str(output), folds=2, **QUICK)
    assert all(time != second[run] for run, time in written(output).items())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"methods": ["nosrc", "cdr"]}, "--methods cannot be 'cdr'"),
        ({"methods": ["nosrc", "cdrs"]}, "needs outside images"),
        ({"seed": 3}, "compare sets --seed itself"),
        ({"sweep": {"dropot": [0.1]}}, "Did you mean --dropout"),
        ({"sweep": {"dropout": [0.1, 7]}}, "--dropout 7"),
        ({"sweep": {"dropout": 0.1}}, "--sweep"),
        ({"sweep": {"split": [[2, 1, 1], [3, 1, 1]]}}, "would change the split"),
        ({"sweep": {"dropout": [0.1] * 200, "hidden_size": [8] * 200}}, "over 10,000 runs"),
        ({"sweep": {"dropout": [0.1, 0.2]}}, "too few validation patients"),
    ],
)
def test_a_mistake_is_refused_before_any_training(flags, cause, phantom_sets, tmp_path):
    with pytest.raises(Exception) as raised:
        compare(str(phantom_sets["dataset_dir"]), str(tmp_path), **QUICK, **flags)
    error = raised.value
    while not isinstance(error, InputError):
        error = error.__cause__
    assert cause in str(error) and not written(tmp_path)
