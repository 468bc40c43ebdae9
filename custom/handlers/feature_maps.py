"""Show where the encoder looks before and after fine-tuning, as in Fig. 3 of the few-shot paper."""

from collections.abc import Sequence
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Events

from custom.data.grouping import grouped
from custom.engines.cross_validation import CrossValidation
from custom.engines.episode_tuner import EpisodeTuner
from custom.evaluation.evidence import grad_cam
from custom.evaluation.plots import feature_maps_figure, png
from custom.files import write_bytes

SHOWN_CASES = 8


class FeatureMaps:
    """Grad-CAM of the true class, on the middle slice of the first cases of the first test fold."""

    def __init__(self, path: Path, classes: Sequence[str]) -> None:
        self.path, self.classes = path, classes

    def attach(self, engine: CrossValidation) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), self)

    def __call__(self, engine: CrossValidation) -> None:
        tuner, support, labels = engine.tuner, engine.last_support, engine.pool.labels
        in_turn = (row for rows in zip_longest(*grouped(engine.tested(), labels.__getitem__)) for row in rows)
        rows = sorted(islice((row for row in in_turn if row is not None), SHOWN_CASES), key=labels.__getitem__)
        slices = torch.stack([(scan := tuner.cases.batch([row]).slices)[len(scan) // 2] for row in rows])
        maps = {"Fine-tuned": _heat(tuner, support, slices, labels[rows])} if tuner.episodes else {}
        tuner.reset()
        maps = {"Starting encoder": _heat(tuner, support, slices, labels[rows]), **maps}
        names = [self.classes[label] for label in labels[rows]]
        write_bytes(self.path, png(feature_maps_figure(slices[:, 0].numpy(), names, maps)))


@torch.no_grad()
def _heat(tuner: EpisodeTuner, support: list[int], slices: torch.Tensor, labels: np.ndarray) -> np.ndarray:
    tuner.fit(support)
    maps = tuner.network.encoder.feature_maps(slices.to(tuner.compute.device) / 255)
    cams = [grad_cam(tuner.network, one[None], label) for one, label in zip(maps, labels.tolist(), strict=True)]
    return torch.cat(cams).cpu().numpy()
