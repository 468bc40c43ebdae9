"""The speed benchmarks, one after another, on a GPU if there is one. Run nothing beside them.

python -m tests.benchmarks WORK [--model MODEL --sizes small,paper]

With a trained MODEL, inference is timed beside stock MONAI too.
"""

import sys
from subprocess import run

import fire
import torch


def main(work, model=None, sizes=("small", "paper")):
    jobs = [["three_level", work, repr(sizes)], *([name, work] for name in ("large_set", "commands", "pretraining"))]
    jobs += [["paper_run", work]] * torch.cuda.is_available()
    for name, *arguments in jobs + [["inference", "speed", work, model]] * bool(model):
        print(f"\n== {name}", flush=True)
        run([sys.executable, "-m", f"tests.benchmarks.{name}", *map(str, arguments)], check=True)


if __name__ == "__main__":
    fire.Fire(main)
