"""One step of `--method cdrs` beside its peers: seconds, peak memory, and the cosine with the exact hypergradient.

python -m tests.benchmarks.three_level WORK [--sizes small,paper --contenders betty,unrolled --batches 20]

On a CPU, each contender has a process of its own. Every step starts from the same partly trained state, on real batches
that are augmented already. There is no dropout, which would wreck Betty's differences.

Betty needs: pip install --no-deps --ignore-requires-python betty-ml==0.2.1
"""

import copy
import gc
import resource
import time
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from pathlib import Path

import fire
import numpy as np
import torch

from custom.engines.compute import Compute
from custom.engines.devices import choose_device, has_bfloat16
from custom.engines.hypergradient import ExactHypergradient
from custom.engines.pooled_trainer import PooledTrainer
from custom.engines.target_trainer import TargetTrainer
from custom.engines.three_level_trainer import ThreeLevelTrainer
from custom.engines.weighting import LearnedWeights
from tests.benchmarks.three_level_peers import on_betty, unrolled
from tests.benchmarks.timing import in_a_process
from tests.support import COVID_CT_MAP, REAL_CT, workflow

ON_GPU = torch.cuda.is_available()
SCANS, SLICES, IMAGES = (8, 16, 32) if ON_GPU else (2, 8, 8)
PAPER = {"batch_size": SCANS, "validation_batch_size": SCANS, "slices": SLICES, "source_batch_size": IMAGES}
SIZES = {"small": ({"preset": "small"}, 20), "paper": ({"preset": "full", **PAPER}, 6)}  # flags, steps before the start
FEW_BATCHES = 3
EXACT = "ours, float32"


class RecordedWeights(LearnedWeights):
    latest = None

    def update(self, rows, hypergradient):
        self.latest = hypergradient.double().cpu()
        super().update(rows, hypergradient)


def default_method(trainer):
    """Screening is done before the first step. What remains of `screened` is a step of `pooled`."""
    source = replace(trainer.target, class_weights=trainer.source.class_weights[:-1], meanings=trainer.meanings)
    common = {"target": trainer.target, "batches": [None], "compute": trainer.compute, "max_epochs": 1, "seed": 0}
    step = PooledTrainer(source, trainer.weights, 1.0, trainer.hypergradient, **common).step
    return lambda batches: step({name: batches[name] for name in ("target", "source")})


CONTENDERS = {  # each makes a step from our trainer
    EXACT: lambda trainer, radius: trainer.step,
    "ours, bfloat16": lambda trainer, radius: trainer.step,
    "betty": on_betty,
    "betty, autocast": lambda trainer, radius: on_betty(trainer, radius, autocast=True),
    "unrolled": lambda trainer, radius: unrolled(trainer),
    "screened": lambda trainer, radius: default_method(trainer),
    "supervised": lambda trainer, radius: lambda batches: TargetTrainer.step(trainer, batches),
}
if ON_GPU:  # TF32 is torch's default there, and only the rows named float32 do without
    CONTENDERS |= {"ours, TF32": CONTENDERS[EXACT], "betty, float32": on_betty}
    CONTENDERS |= {f"betty, its {name}": partial(on_betty, precision=name) for name in ("bf16", "fp16")}
if not has_bfloat16(choose_device(None)):
    del CONTENDERS["ours, bfloat16"], CONTENDERS["betty, autocast"]


def write_start(path, flags, steps, batches):
    data = {"dataset_dir": REAL_CT / "cc-ccii-128", "source_dir": REAL_CT / "covid-ct", "label_map": COVID_CT_MAP}
    job = workflow("train", **flags, **data, method="cdrs", dropout=0, report=False, output_dir=path.with_suffix(""))
    job.initialize()
    trainer = job.parser.get_parsed_content("train#trainer")

    def drawn(step):
        return {name: batch.to(trainer.compute.device) for name, batch in trainer.batches[step].items()}

    for learner in trainer.learners().values():
        learner.network.train()
    trainer.prepare()
    for step in range(steps):
        trainer.step(drawn(step))
    augmented = [
        one | {"target": trainer.target_scans(one), "source": trainer.augmentation(one["source"])}
        for one in map(drawn, range(steps, steps + batches))
    ]
    parts = ("source", "target", "transfer", "transfer_weight", "ranked_slices", "meanings")
    arguments = {name: getattr(trainer, name) for name in parts}
    torch.save((arguments, trainer.weights.values, trainer.compute.chunk_size, augmented), path)


def measure(path, contender, count, radius):
    """Each step's seconds and hypergradient, and the peak in GB: of the GPU, or else of the whole process."""
    arguments, values, chunk_size, batches = torch.load(path, weights_only=False)
    compute = Compute(None, contender not in (EXACT, "ours, TF32"), chunk_size)
    weights, torch.backends.cudnn.allow_tf32 = RecordedWeights(len(values)), "float32" not in contender
    torch.backends.cudnn.deterministic = not contender.startswith(("betty", "unrolled"))  # peers are free of that
    common = {"batches": [None], "compute": compute, "max_epochs": 1, "seed": 0}
    trainer = ThreeLevelTrainer(**arguments, weights=weights, hypergradient=ExactHypergradient(), **common)
    parts = [part for one in trainer.learners().values() for part in (one.network, one.optimizer)]
    start = copy.deepcopy([part.state_dict() for part in parts])
    weights.values.copy_(values)
    step, seconds, found = CONTENDERS[contender](trainer, radius), [], []
    warm_up = [*{tuple(len(part.slices) for part in one.values()): one for one in batches}.values()] * ON_GPU
    for number, batch in enumerate(warm_up + batches[:count], -len(warm_up)):  # cuDNN plans for each shape once
        for part, state in zip(parts, start, strict=True):
            part.load_state_dict(copy.deepcopy(state))
        weights.values.copy_(values)
        torch.manual_seed(number)
        torch.get_device_module(compute.device).synchronize()
        began = time.perf_counter()
        step(batch)
        torch.get_device_module(compute.device).synchronize()
        if number >= 0:
            seconds.append(time.perf_counter() - began)
            found += [] if weights.latest is None else [weights.latest.numpy()]
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return seconds, found, peak / 1e9


def with_a_peak_of_its_own(function, *arguments):
    if not ON_GPU:
        return in_a_process(function, *arguments)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    return function(*arguments)


def main(work, sizes=tuple(SIZES), contenders=tuple(CONTENDERS), batches=20, radius=0.01):
    for size in [sizes] if isinstance(sizes, str) else sizes:
        if not (path := Path(work).resolve() / f"{size}-{batches}.pt").exists():
            with_a_peak_of_its_own(write_start, path, *SIZES[size], batches)
        print(f"\n{size}\ncontender | batches | median seconds a step | peak GB | mean cosine", flush=True)
        exact = []
        for contender in dict.fromkeys([EXACT, *([contenders] if isinstance(contenders, str) else contenders)]):
            few = size == "paper" and not ON_GPU and contender in ("unrolled", "screened", "supervised")
            try:
                count = FEW_BATCHES if few else batches
                seconds, found, peak = with_a_peak_of_its_own(measure, path, contender, count, radius)
            except BrokenProcessPool, torch.OutOfMemoryError:
                print(contender, "its process died, or ran out of memory", sep=" | ", flush=True)
                continue
            exact = exact or found
            cosines = [a @ b / (np.linalg.norm(a) * np.linalg.norm(b)) for a, b in zip(found, exact, strict=False)]
            cells = [f"{np.median(seconds[1:]):.3f}", f"{peak:.2f}", f"{np.mean(cosines):.3f}" if found else ""]
            print(contender, len(seconds), *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
