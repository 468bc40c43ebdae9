"""Every command as a whole process, on 36 and on 360 phantom scans, with little training so that the rest shows.

python -m tests.benchmarks.commands WORK
"""

import sys
import tempfile
from pathlib import Path

import fire

from custom.data.phantom_sets import write_phantom_scans, write_phantom_source
from tests.benchmarks.timing import whole_process
from tests.support import BUNDLE, CONSOLE, command

PATIENTS_A_CLASS = (12, 120)


def commands(data, out):
    scans, model = {"dataset_dir": data / "target"}, {"checkpoint": out / "first/model.pt"}
    brief = {"preset": "phantom", **scans, "cache_dir": out / "cache"}
    training, few = brief | {"source_dir": data / "source", "epochs": 1}, ["--episodes", 2, "--folds", 3]
    return {
        "import monai.bundle": [sys.executable, "-c", "import monai.bundle"],
        "pneumonia-ct --help": [CONSOLE, "--help"],
        "inspect": [CONSOLE, "inspect", data / "target"],
        "training, first pass": command("train", **training, output_dir=out / "first"),
        "training, second pass": command("train", **training, output_dir=out / "second"),
        "evaluation": command("evaluate", **scans, **model, output_dir=out / "evaluated"),
        "inference": command("inference", **scans, **model, output_dir=out / "scored"),
        "inference, second pass": command("inference", **scans, **model, output_dir=out / "scored"),
        "inference, no report": command("inference", **scans, **model, report=False, output_dir=out / "bare"),
        "adapt": [CONSOLE, "adapt", model["checkpoint"], data / "target", out / "adapted", *few],
        "pre-training": command("pretrain", **brief, epochs=1, output_dir=out / "pretrained"),
        "few-shot": command("fewshot", **brief, output_dir=out / "few") + few,
    }


def main(work):
    cells = {}
    for count in PATIENTS_A_CLASS:
        if not ((data := Path(work).resolve() / f"phantoms-{count}") / "source/labels.csv").exists():
            write_phantom_scans(data / "target", count, seed=0)
            write_phantom_source(data / "source", 2 * count, seed=1)
        with tempfile.TemporaryDirectory(dir=work) as out:
            for name, arguments in commands(data, Path(out).resolve()).items():
                cells.setdefault(name, []).append("{:.1f} s, up to {:.0f} MB".format(*whole_process(arguments, BUNDLE)))
    print("command", *(f"{3 * count} scans" for count in PATIENTS_A_CLASS), sep=" | ")
    for name, found in cells.items():
        print(name, *found, sep=" | ", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
