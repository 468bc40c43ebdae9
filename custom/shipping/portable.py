"""A trained network as TorchScript and ONNX."""

import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from monai.data import save_net_with_metadata

from custom.errors import InputError
from custom.networks import TrainedClassifier

TOLERANCE = 1e-3  # of a probability
ANY_SIZE = {"image": {0: "scans", 2: "slices"}, "pred": {0: "scans"}}


@torch.no_grad()
def write_portable_models(network: TrainedClassifier, folder: Path, metadata: dict[str, Any]) -> None:
    """model.ts and model.onnx. Each is run at other sizes than it was made with, and must agree with `network`."""
    size, generator = network.described.preprocessing["size"], torch.Generator().manual_seed(0)
    example, *checks = (
        torch.rand(*some, size, size, generator=generator) for some in ((1, 1, 4), (2, 1, 7), (1, 1, 1))
    )
    script, graph = str(folder / "model.ts"), str(folder / "model.onnx")
    try:
        with warnings.catch_warnings(action="ignore"):
            _save_script(network, script, metadata)
            names = {"input_names": ["image"], "output_names": ["pred"], "dynamic_axes": ANY_SIZE}
            torch.onnx.export(network, (example,), graph, dynamo=False, **names)  # type: ignore[arg-type]
            scripted, session = torch.jit.load(script), onnxruntime.InferenceSession(graph)
        for scans in checks:
            wanted = network(scans).exp()
            for found in (scripted(scans), torch.from_numpy(session.run(None, {"image": scans.numpy()})[0])):
                torch.testing.assert_close(found.exp(), wanted, atol=TOLERANCE, rtol=0)
    except OSError:
        raise
    except Exception as error:  # the compilers share no base class
        raise InputError(
            f"This model, on {network.encoder.name}, does not convert to TorchScript and ONNX: "
            f"{str(error).strip()[:200]}\nTrain one with a ResNet, DenseNet or EfficientNet backbone."
        ) from error


def _save_script(network: TrainedClassifier, path: str, metadata: dict[str, Any]) -> None:
    """Without TorchScript's debugging records, which hold the paths of the source files."""
    save_net_with_metadata(torch.jit.script(network), buffer := io.BytesIO(), False, meta_values=metadata)
    with zipfile.ZipFile(buffer) as whole, zipfile.ZipFile(path, "w") as kept:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                kept.writestr(entry.filename, whole.read(entry))
