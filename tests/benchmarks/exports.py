"""How far TorchScript, ONNX Runtime and MONAI Label are from batch inference, on the real chests.

python -m tests.benchmarks.exports WORK RUN
"""

import time
from pathlib import Path

import fire
import numpy as np
import torch
from scipy.special import softmax

from custom.data.discovery import find_scans
from custom.data.scan import Rejected
from custom.shipping.export import export_model
from custom.shipping.network_input import network_input
from custom.shipping.portable import onnxruntime
from tests.label.server import Server
from tests.support import REAL_CT


def main(work, run):
    work = Path(work).resolve()
    bundle, _ = export_model(Path(run), work, "", "")
    script, graph = (
        torch.jit.load(bundle / "models/model.ts"),
        onnxruntime.InferenceSession(bundle / "models/model.onnx"),
    )
    (work / "studies").mkdir()
    print("scan | batch inference | TorchScript | ONNX Runtime | Label | Label's seconds")
    with Server(bundle, work / "studies") as server:
        for number, path in enumerate(dict.fromkeys(scan.path for scan in find_scans(REAL_CT / "hospital"))):
            try:
                scans = network_input(path, server.model)
            except Rejected:
                continue
            (wanted,) = server.batch_scores(path, work / f"scored-{number}").values()
            start, served = time.perf_counter(), server.scores(path)
            seconds, logits = time.perf_counter() - start, script(torch.from_numpy(scans)).detach().numpy()[0]
            found = [softmax(logits), softmax(graph.run(None, {"image": scans})[0][0]), [*map(served.get, wanted)]]
            gaps = [f"{np.abs(one - np.array([*wanted.values()])[: len(one)]).max():.4f}" for one in found]
            print(path.name, np.round([*wanted.values()], 3), *gaps, f"{seconds:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
