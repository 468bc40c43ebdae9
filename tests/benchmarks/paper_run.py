"""Hours for the paper's whole run, from a few epochs of its networks and batches on phantoms. It needs a GPU.

python -m tests.benchmarks.paper_run WORK [--method cdrs --epochs 4, and other settings of train.json]
"""

import tempfile
import time
from collections import defaultdict
from pathlib import Path

import fire
import numpy as np
import torch
from ignite.engine import Events

from custom.data.phantom_sets import write_phantom_source
from tests.benchmarks.generated import write_scans
from tests.support import workflow

SCANS, SPLIT = 210, [0.6, 0.3, 0.1]  # batches of 63, for training and validation alike
PAPER = {"preset": "full", "lungs_only": False, "window": [-1350, 150], "top_slices": 0, "calibration_share": 0}
FULL_SETS = {"the paper's 2,218 scans": 2218, "all 4,178": 4178}
PAPERS_EPOCHS, PAPERS_BATCH = 150, 64


def timed_parts(trainer, scorer):
    """Seconds of each step, epoch and validation of the coming run, by name."""
    seconds, began = defaultdict(list), {}

    def now():
        torch.cuda.synchronize()
        return time.perf_counter()

    for name, engine, start, end in (
        ("step", trainer, Events.ITERATION_STARTED, Events.ITERATION_COMPLETED),
        ("epoch", trainer, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED),
        ("validation", scorer, Events.STARTED, Events.COMPLETED),
    ):
        engine.add_event_handler(start, lambda _, name=name: began.update({name: now()}))
        engine.add_event_handler(end, lambda _, name=name: seconds[name].append(now() - began[name]))
    return seconds


def main(work, method="cdrs", epochs=4, **flags):
    work = Path(work).resolve() / "paper"
    write_scans(work / "scans", SCANS, slices=96, size=96)
    if not (work / "source").exists():
        write_phantom_source(work / "source", 128, seed=1)
    flags |= {"dataset_dir": work / "scans", "source_dir": work / "source", "cache_dir": work / "cache"}
    with tempfile.TemporaryDirectory(dir=work) as output:
        job = workflow("train", **PAPER, **flags, method=method, epochs=epochs, split=SPLIT, output_dir=output)
        job.initialize()
        trainer, scorer = map(job.parser.get_parsed_content, ("train#trainer", "validate#evaluator"))
        seconds, steps = timed_parts(trainer, scorer), len(trainer.batches)
        job.run()
    step, epoch = np.median(seconds["step"][steps:]), np.median(seconds["epoch"][1:])
    validation = np.median(seconds["validation"][1:] or [0])
    rest, a_scan = epoch - steps * step - validation, validation / len(scorer.scans)
    print(f"{method}: a step {step:.2f} s; validation {a_scan * 1e3:.0f} ms a scan; the rest of an epoch {rest:.1f} s")
    print(f"  first epoch {seconds['epoch'][0]:.0f} s; peak {torch.cuda.max_memory_allocated() / 1e9:.0f} GB")
    for name, count in FULL_SETS.items():
        trained, held_out = (0.7 * count, 0.15 * count) if validation else (0.85 * count, 0)
        hours = PAPERS_EPOCHS * (np.ceil(trained / PAPERS_BATCH) * step + held_out * a_scan + rest) / 3600
        print(f"  {PAPERS_EPOCHS} epochs on {name}: {hours:.1f} hours", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
