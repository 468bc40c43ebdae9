"""An epoch of `cdrs` on as many generated scans as CC-CCII has, and on a tenth: memory, and the wait for data.

python -m tests.benchmarks.large_set WORK [--preset phantom]

The default preset has the quickest steps, so waiting shows most. Phantoms have 12 slices of 96 px, to save time.
"""

import resource
import time
from pathlib import Path

import fire
from ignite.engine import Events
from ignite.handlers import Timer

from custom.data.phantom_sets import write_phantom_source
from custom.files import csv_bytes, write_bytes
from tests.benchmarks.generated import write_scans
from tests.benchmarks.timing import in_a_process
from tests.support import workflow

COUNTS = (418, 4178)


def measure(work, count, preset):
    flags = {"dataset_dir": work / f"scans/{count}.csv", "source_dir": work / "source", "cache_dir": work / "cache"}
    job, start = (
        workflow("train", **flags, preset=preset, method="cdrs", epochs=1, output_dir=work / "run"),
        time.time(),
    )
    job.initialize()
    trainer, waiting, steps = job.parser.get_parsed_content("train#trainer"), Timer(), Timer()
    prepared = time.time() - start
    for timer, until in ((waiting, Events.GET_BATCH_COMPLETED), (steps, Events.ITERATION_COMPLETED)):
        timer.attach(trainer, start=Events.GET_BATCH_STARTED(once=1), pause=until, resume=Events.GET_BATCH_STARTED)
    job.run()
    peak, share = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, waiting.value() / steps.value()
    return f"{prepared:.0f} s | {steps.value():.0f} s | {share:.1%} | {time.time() - start:.0f} s | {peak:.0f} MB"


def main(work, preset="phantom"):
    work = Path(work).resolve() / "large"
    rows = write_scans(work / "scans", max(COUNTS), slices=12, size=96)
    write_phantom_source(work / "source", 200, seed=1)
    print("scans | preparing | an epoch's steps | of that, waiting for data | whole run | peak memory")
    for count in COUNTS:
        write_bytes(work / f"scans/{count}.csv", csv_bytes([("path", "label", "patient"), *rows[:count]]))
        print(count, in_a_process(measure, work, count, preset), sep=" | ", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
