"""The `small` preset on cc-ccii-128 with covid-ct as its source, beside a linear probe on the same splits.

python -m tests.benchmarks.small_preset OUTPUT_DIR
"""

import json
import subprocess
import time
from pathlib import Path

import fire
import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support import BUNDLE, REAL_CT, command, read_rows

TARGET, SOURCE = REAL_CT / "cc-ccii-128", REAL_CT / "covid-ct"


@torch.no_grad()
def probe_features(paths):
    """Frozen ImageNet ResNet-18 features of every slice as it is stored, averaged over the scan."""
    encoder = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, deviation = (torch.tensor(encoder.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    features = []
    for path in paths:
        slices = np.stack([np.asarray(Image.open(file).convert("L")) for file in (TARGET / path).iterdir()])
        features.append(encoder((torch.from_numpy(slices)[:, None] / 255 - mean) / deviation).mean(dim=0).numpy())
    return np.stack(features)


def linear_probe():
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.05, max_iter=1000))


def probe_f1(features, rows, fitted_on):
    labels, splits = (np.array([row[column] for row in rows]) for column in ("label", "split"))
    fit, test = np.isin(splits, fitted_on), splits == "test"
    probe = linear_probe().fit(features[fit], labels[fit])
    return f1_score(labels[test], probe.predict(features[test]), average="macro")


def main(output_dir, seeds=(0, 1, 2)):
    table, features = [], None
    print("seed  minutes  ours   probe (train)  probe (train + validation)")
    for seed in seeds:
        output, start = Path(output_dir).resolve() / f"seed{seed}", time.perf_counter()
        flags = {"preset": "small", "dataset_dir": TARGET, "source_dir": SOURCE, "output_dir": output, "seed": seed}
        output.mkdir(parents=True, exist_ok=True)
        with open(output / "log.txt", "w") as log:
            subprocess.run(command("train", **flags), cwd=BUNDLE, check=True, stdout=log, stderr=log)
        minutes, rows = (time.perf_counter() - start) / 60, read_rows(output / "split.csv")
        features = probe_features(row["path"] for row in rows) if features is None else features
        ours = json.loads((output / "metrics.json").read_text())["macro_f1"]
        table.append([minutes, ours, *(probe_f1(features, rows, on) for on in (["train"], ["train", "validation"]))])
        print("{:<4}  {:7.1f}  {:.3f}  {:<13.3f}  {:.3f}".format(seed, *table[-1]), flush=True)
    print("mean  {:7.1f}  {:.3f}  {:<13.3f}  {:.3f}".format(*np.mean(table, axis=0)))


if __name__ == "__main__":
    fire.Fire(main)
