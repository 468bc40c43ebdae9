"""Label runs `pre_transforms`, `inferer` and `postprocessing`, and returns nothing but the scores in `pred`."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from custom.data.preprocessing import ScanPreprocessing
from custom.data.scan import Rejected
from custom.data.single_scan import only_scan
from custom.engines.compute import Compute
from custom.engines.predictor import FastPredictor
from custom.errors import InputError
from custom.evaluation.calibration import Calibration
from custom.evaluation.predictions import judge
from custom.networks import TrainedClassifier
from custom.networks.model_file import ModelCard

logger = logging.getLogger(__name__)
STATUSES = ("review", "skipped", "failed")
BELOW_A_FLAG = 0.999999


def answer_channels(card: ModelCard) -> list[str]:
    return [*card.classes, *STATUSES]


class Reading(NamedTuple):
    """`card` is that of the weights in use, which training may have replaced since the config was read."""

    logits: np.ndarray
    distance: float
    card: ModelCard


class ReadScan:
    """From the path in `image` to its slices, [1, S, H, W] in [0, 1]. A rejected scan has none."""

    def __init__(self, preprocessing: ScanPreprocessing, takes: str) -> None:
        self.preprocessing, self.takes = preprocessing, takes

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        try:
            scan, prepared = only_scan(Path(data["image"]), self.preprocessing, self.takes)
        except Rejected as rejection:
            return data | {"image": torch.empty(1, 0, 0, 0), "rejection": rejection}
        return data | {"image": torch.from_numpy(prepared.pixels)[None] / 255, "scan": scan, "prepared": prepared}


class ScanInferer:
    """Scans [B, 1, S, H, W] to their `Reading`s, by the same passes as batch inference."""

    def __init__(self, mixed_precision: bool, chunk_size: int | None) -> None:
        self.settings = mixed_precision, chunk_size
        self._latest: FastPredictor | None = None

    @torch.no_grad()
    def __call__(self, scans: Tensor, network: TrainedClassifier) -> list[Reading | None]:
        predictor = self._latest
        if predictor is None or predictor.card is not network.described:
            card, compute = network.described, Compute(scans.device, *self.settings)
            prepare = ScanPreprocessing(**card.preprocessing)
            self._latest = predictor = FastPredictor(network, card, prepare, compute, explain=False)
        slices = (255 * scans.transpose(1, 2)).round().to(torch.uint8)
        return [Reading(*predictor.outputs(one)[:2], predictor.card) if len(one) else None for one in slices]


class Answer:
    """Sets `pred` to each class's probability, then 1 or 0 for each of `STATUSES`. A raised flag scores highest."""

    def __init__(self, metadata: str, card: ModelCard) -> None:
        self.channels = answer_channels(card)
        first = next(iter(json.loads(Path(metadata).read_bytes())["network_data_format"]["outputs"].values()))
        if list(first["channel_def"].values()) != self.channels:
            raise InputError("metadata.json does not name this model's classes. Run pneumonia-ct export on the model.")

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        if rejection := data.get("rejection"):
            return self._scored(data, rejection.status, str(rejection), ())
        logits, distance, card = data["pred"]
        row = judge(data["scan"], data["prepared"], logits, distance, card, Calibration.of(card))
        return self._scored(data, row.status, row.reason, row.probabilities)

    def _scored(self, data: dict[str, Any], status: str, reason: str, probabilities: Any) -> dict[str, Any]:
        scores = torch.tensor([name == status for name in self.channels], dtype=torch.float32)
        scores[: len(probabilities)] = torch.tensor(probabilities).clamp(max=BELOW_A_FLAG)
        if reason:
            logger.warning("%s: %s", status, reason)
        # Label would resize the scores to the shape of any image that is left.
        kept = {key: value for key, value in data.items() if key not in ("image", "scan", "prepared", "rejection")}
        return kept | dict.fromkeys(("pred", "answer"), MetaTensor(scores))
