"""Few-shot classification and `adapt` on covid-ct. Finished runs are kept, and unfinished ones resume.

python -m tests.benchmarks.few_shot table OUTPUT_DIR [--only NAME,NAME]
python -m tests.benchmarks.few_shot adapt OUTPUT_DIR MODEL
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import fire
import numpy as np
from PIL import Image
from scipy.special import softmax

from custom.data.labels import read_labelled_set
from custom.data.preprocessing import ScanPreprocessing
from custom.engines.compute import Compute
from custom.engines.predictor import FastPredictor
from custom.evaluation.metrics import full_metrics
from custom.files import csv_bytes
from custom.networks import ScanClassifier
from custom.networks.model_file import ModelFile
from tests.support import REAL_CT, read_rows, run_config

COVID_CT = REAL_CT / "covid-ct"
ROWS = [("imagenet", "frozen"), ("moco", "frozen"), ("imagenet", "prototypical"), ("moco", "prototypical")]
ROWS += [("imagenet", "supervised")]
RUNS = [f"{start}-{method}-{protocol}" for protocol in ("paper", "strict") for start, method in ROWS]
RUNS += ["imagenet-linear-paper", "imagenet-prototypical-paper-plain", "moco-prototypical-paper-medseg"]


def covid_ct():
    return [row | {"path": COVID_CT / row["path"]} for row in read_rows(COVID_CT / "labels.csv")]


def listed(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    columns = ("path", "label", "patient")
    (folder / "labels.csv").write_bytes(csv_bytes([columns, *([row[name] for name in columns] for row in rows)]))
    return folder


def with_medseg(folder):
    """Turned upright. It names no patients, so each slice counts as one, and neighbours can straddle folds."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in (REAL_CT / "medseg/images").iterdir():
        Image.open(file).transpose(Image.Transpose.ROTATE_270).save(folder / f"{file.stem}.png")
    added = [{"path": file, "label": "COVID", "patient": file.name} for file in sorted(folder.glob("*.png"))]
    return listed(folder, covid_ct() + added)


def moco_encoder(output):
    if not (output / "moco/model.pt").exists():
        (output / "unlabelled").mkdir(parents=True, exist_ok=True)
        for name in ("cc-ccii-128", "hospital"):
            (output / "unlabelled" / name).unlink(missing_ok=True)
            (output / "unlabelled" / name).symlink_to(REAL_CT / name)
        run_config("pretrain", preset="small", dataset_dir=output / "unlabelled", output_dir=output / "moco")
    return output / "moco/model.pt"


def cross_validate(output, name):
    """Also scores the patients of covid-ct's official test split apart: no setting was chosen on them."""
    start, method, protocol, *extra = name.split("-")
    flags = {"preset": "small", "method": method, "protocol": protocol, "cache_dir": output / "cache"}
    flags |= {
        "dataset_dir": with_medseg(output / "medseg") if "medseg" in extra else COVID_CT,
        "output_dir": output / name,
    }
    flags |= {"encoder": moco_encoder(output)} if start == "moco" else {}
    flags |= {"lungs_only": False} if "plain" in extra else {}
    parser = run_config("fewshot", **flags, **({"shots": [1, 5], "draws": 10} if protocol == "strict" else {}))
    engine, data = parser.get_parsed_content("train#trainer"), parser.get_parsed_content("data")
    official = {str(row["path"]) for row in covid_ct() if row["split"] == "test"}
    rows = np.array([scan.files[0] in official for scan in data.cases.scans])
    probabilities = softmax(engine.logits[engine.shots.index(5)][:, rows].double().numpy(), axis=2)
    apart = full_metrics(data.labels[rows], probabilities, data.patients[rows], data.found.classes)
    (output / name / "official_test.json").write_text(json.dumps(apart))


def figure(metrics, name):
    return "{:.3f} ({:.2f} to {:.2f})".format(metrics[name], *metrics["intervals"][name])


def table(output_dir, only=RUNS):
    output = Path(output_dir).resolve()
    print("run | 1 shot: accuracy | AUC | 5 shots: accuracy | AUC | labels | official test patients: accuracy | AUC")
    for name in only.split(",") if isinstance(only, str) else only:
        if not (output / name / "official_test.json").exists():
            cross_validate(output, name)
        shots = json.loads((output / name / "metrics.json").read_text())["shots"]
        apart = json.loads((output / name / "official_test.json").read_text())
        cells = [figure(found, metric) for found in (shots["1"], shots["5"], apart) for metric in ("accuracy", "auc")]
        print(name, *cells[:4], round(shots["5"]["labels_used"]), *cells[4:], sep=" | ", flush=True)


def timed_adapt(model, dataset, output):
    start, flags = time.perf_counter(), ["--checkpoint", model, "--dataset_dir", dataset, "--output_dir", output]
    subprocess.run([Path(sys.executable).with_name("pneumonia-ct"), "adapt", *flags], check=True, capture_output=True)
    metrics = json.loads((output / "metrics.json").read_text())
    return time.perf_counter() - start, metrics["before"]["accuracy"], metrics["after"]["accuracy"]


def one_case_each(rows, patients_per_class, generator):
    shuffled = {row["patient"]: row for row in generator.permutation(rows)}.values()
    by_class = [[row for row in shuffled if row["label"] == label] for label in sorted({row["label"] for row in rows})]
    return [row for members in by_class for row in members[:patients_per_class]]


def answers_for_slices(model, dataset):
    """Inference would skip single slices for a model of volumes, so this goes past that check."""
    file = ModelFile(model)
    network = file.load_into(ScanClassifier.from_settings(file.card.network))
    predictor = FastPredictor(network, file.card, ScanPreprocessing(**file.card.preprocessing), Compute(None), False)
    return [(predictor(case.scan), case.label) for case in read_labelled_set(dataset).cases]


def accuracy_on(dataset, model):
    return np.mean([row.label == label for row, label in answers_for_slices(model, dataset)])


def adapt(output_dir, model, sizes=(5, 50), seeds=(0, 1, 2)):
    """`model` knows cc-ccii-128's classes. covid-ct's are renamed to two of them, so that it can answer."""
    output, generator = Path(output_dir).resolve(), np.random.default_rng(0)
    scans = sorted((REAL_CT / "cc-ccii-128").glob("*/*/*"))
    scans = [{"path": scan, "label": scan.parts[-3], "patient": scan.parts[-2]} for scan in scans]
    longest = [row for row in scans if len(list(row["path"].iterdir())) >= 12]
    seconds = timed_adapt(model, listed(output / "scans", one_case_each(longest, 5, generator)), output / "timed")[0]
    print(f"3 classes × 5 scans of 12 slices or more: {seconds:.0f} s")
    rows = [row | {"label": {"COVID": "NCP", "NonCOVID": "Normal"}[row["label"]]} for row in covid_ct()]
    print("slices a class | seed | seconds | leave-one-out: before | after | other patients: before | after")
    for size in sizes:
        for seed in seeds:
            folder, few = output / f"{size}-{seed}", one_case_each(rows, size, np.random.default_rng(seed))
            seconds, *left_out = timed_adapt(model, listed(folder / "few", few), folder / "adapted")
            taken = {row["patient"] for row in few}
            rest = listed(folder / "rest", [row for row in rows if row["patient"] not in taken])
            others = [accuracy_on(rest, file) for file in (model, folder / "adapted/model.pt")]
            print(size, seed, round(seconds), *(f"{value:.3f}" for value in left_out + others), sep=" | ", flush=True)


if __name__ == "__main__":
    fire.Fire({"table": table, "adapt": adapt})
