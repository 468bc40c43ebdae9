"""Calibration and review on cc-ccii-128, out of fold by patient, and what those models say of other sites.

python -m tests.benchmarks.trust OUTPUT_DIR
"""

from functools import cache
from pathlib import Path

import fire
import numpy as np
from sklearn.metrics import f1_score

from custom.data.labels import read_labelled_set
from custom.data.patients import patient_numbers
from custom.data.preprocessing import ScanPreprocessing
from custom.data.splits import patient_folds
from custom.evaluation.audit import Audit, examine
from custom.evaluation.calibration import UNFAMILIAR, UNSURE
from custom.evaluation.metrics import headline_metrics
from custom.files import csv_bytes, write_bytes
from custom.networks.model_file import ModelFile
from tests.benchmarks.few_shot import answers_for_slices
from tests.benchmarks.probe import fitted_probe, probe_features
from tests.support import COVID_CT_MAP, REAL_CT, read_rows, run_config

FOLDS = 5


@cache
def cases_in_folds():
    """cc-ccii-128's cases, with each one's patient number and fold."""
    labelled, preprocessing = read_labelled_set(REAL_CT / "cc-ccii-128"), ScanPreprocessing(128, 12)
    cases, audit = labelled.cases, Audit([examine(case, preprocessing(case.scan)) for case in labelled.cases])
    patients = np.array(patient_numbers(cases, duplicates=audit.pairs))
    labels = np.array([labelled.classes.index(case.label) for case in cases])
    return cases, patients, patient_folds(labels, patients, patients > 0, FOLDS, seed=0)


def train_folds(output, folds_to_train=range(FOLDS), **given):
    cases, patients, folds = cases_in_folds()
    for fold in folds_to_train:
        splits = np.where(folds == fold, "test", "train")
        rows = [(case.scan.path, case.label, *rest) for case, *rest in zip(cases, patients, splits, strict=True)]
        write_bytes(output / f"lists/{fold}.csv", csv_bytes([("path", "label", "patient", "split"), *rows]))
        if not (output / f"fold{fold}/model.pt").exists():
            flags = {"dataset_dir": output / f"lists/{fold}.csv", "cache_dir": output / "cache"}
            flags |= {"source_dir": REAL_CT / "covid-ct", "label_map": COVID_CT_MAP} | given
            run_config("train", preset="small", **flags, output_dir=output / f"fold{fold}")
    return sorted({case.label for case in cases})


def probe_of(output, fold):
    return fitted_probe([row for row in read_rows(output / f"lists/{fold}.csv") if row["split"] != "test"])


def at_home(output, classes):
    rows = [row | {"fold": fold} for fold in range(FOLDS) for row in read_rows(output / f"fold{fold}/predictions.csv")]
    truth = np.array([classes.index(Path(row["path"]).parts[-3]) for row in rows])
    probabilities = np.array([[float(row[f"p_{name}"]) for name in classes] for row in rows])
    print({name: round(value, 3) for name, value in headline_metrics(truth, probabilities).items()})
    probes = [probe_of(output, fold) for fold in range(FOLDS)]
    answers = [classes.index(probes[row["fold"]].predict([probe_features(row["path"])])[0]) for row in rows]
    print(f"the linear probe, on all the training folds: macro-F1 {f1_score(truth, answers, average='macro'):.3f}")
    wrong, ok = probabilities.argmax(axis=1) != truth, np.array([row["status"] == "ok" for row in rows])
    unsure, unfamiliar = (np.array([reason in row["reason"] for row in rows]) for reason in (UNSURE, UNFAMILIAR))
    print(f"unsure {unsure.mean():.3f}, unfamiliar {unfamiliar.mean():.3f}, either {(unsure | unfamiliar).mean():.3f}")
    print(f"review {1 - ok.mean():.3f}; wrong: {wrong.sum()} of {len(rows)}, and {wrong[ok].sum()} of {ok.sum()} ok")
    mixed = (probabilities.argmax(axis=1) == classes.index("Normal")) != (truth == classes.index("Normal"))
    print(f"of the wrong answers, {mixed.sum()} confuse health and disease")
    missed, confidence = mixed & (truth != classes.index("Normal")), probabilities.max(axis=1)
    print(f"diseased scans called normal: {missed.sum()}, and {missed[ok].sum()} of them ok")
    print(f"wrong among the surest 85%: {wrong[confidence > np.quantile(confidence, 0.15)].mean():.3f}")


def elsewhere(output, fold):
    model, scored = output / f"fold{fold}/model.pt", output / f"hospital{fold}"
    run_config("inference", dataset_dir=REAL_CT / "hospital", checkpoint=model, output_dir=scored, report=False)
    for row in read_rows(scored / "predictions.csv"):
        if row["prediction"]:
            chances = " ".join(f"{name} {float(row[f'p_{name}']):.2f}" for name in ModelFile(model).card.classes)
            print(f"  {row['path'][:18]:18} {chances}  {row['status']:6} {row['reason'][:45]}")
    rows = [row for row, _ in answers_for_slices(model, REAL_CT / "covid-ct")]
    print(f"  covid-ct slices found unfamiliar: {np.mean([UNFAMILIAR in row.reason for row in rows]):.3f}", flush=True)


def main(output_dir):
    output = Path(output_dir).resolve()
    at_home(output, train_folds(output))
    for fold in range(FOLDS):
        print(f"The model of fold {fold}:")
        elsewhere(output, fold)


if __name__ == "__main__":
    fire.Fire(main)
