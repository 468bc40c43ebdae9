"""What model.ts and model.onnx take."""

from pathlib import Path

import numpy as np

from custom.data.preprocessing import ScanPreprocessing
from custom.data.single_scan import only_scan
from custom.networks.model_file import ModelFile


def network_input(scan: str | Path, checkpoint: str | Path) -> np.ndarray:
    """A file or a folder to float32 [1, 1, S, H, W]. Raises `Rejected` for what inference would not score."""
    card = ModelFile(checkpoint).classifier()
    prepared = only_scan(Path(scan), ScanPreprocessing(**card.preprocessing), card.takes)[1]
    return prepared.pixels[None, None].astype(np.float32) / 255
