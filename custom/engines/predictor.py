"""From one scan to its `Prediction`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from custom.data.preprocessing import Prepared
from custom.data.scan import Rejected, Scan
from custom.engines.compute import Compute
from custom.evaluation import evidence
from custom.evaluation.calibration import Calibration
from custom.evaluation.predictions import Prediction, judge
from custom.networks import ScanClassifier
from custom.networks.fast_form import FastEncoder
from custom.networks.model_file import ModelCard


class Predictor:
    """Uses the network as it is at each call, so it also serves during training. Safe to call from several threads."""

    def __init__(
        self, network: ScanClassifier, card: ModelCard, prepare: Callable[[Scan], Prepared], compute: Compute
    ) -> None:
        self.network, self.card, self.prepare, self.compute = network.to(compute.device), card, prepare, compute
        self.calibration = Calibration.of(card)

    @torch.no_grad()
    def __call__(self, scan: Scan) -> Prediction:
        try:
            prepared = self.prepare(scan)
        except Rejected as rejection:
            return Prediction(scan, rejection.status, str(rejection))
        slices = torch.from_numpy(prepared.pixels)[:, None].to(self.compute.device)
        logits, distance, features = self.outputs(slices)
        prediction = judge(scan, prepared, logits, distance, self.card, self.calibration)
        if prediction.label:
            prediction.evidence = self._explain(prepared, slices, features, list(prediction.probabilities))
        return prediction

    def outputs(self, slices: Tensor) -> tuple[np.ndarray, float, Tensor]:
        """A scan's logits, its distance from the training data, and its slices' features."""
        features = self.encode(slices)
        logits = self.network.head(features, torch.tensor([len(slices)]))[0].cpu().numpy()
        return logits, self.calibration.distance(self.network.summary(features).cpu().numpy()), features

    def encode(self, slices: Tensor) -> Tensor:
        return self.compute.encode(self.network.encoder, slices)

    def _explain(
        self, prepared: Prepared, slices: Tensor, features: Tensor, probabilities: list[float]
    ) -> evidence.Evidence | None:
        return None


class FastPredictor(Predictor):
    """For a network that has finished training. With `explain`, each prediction carries its evidence."""

    def __init__(
        self,
        network: ScanClassifier,
        card: ModelCard,
        prepare: Callable[[Scan], Prepared],
        compute: Compute,
        explain: bool,
    ) -> None:
        super().__init__(network.requires_grad_(False), card, prepare, compute)
        self.feature_maps = FastEncoder(self.network.encoder, compute.bfloat16)
        self.explain = explain and network.judges_slices

    def encode(self, slices: Tensor) -> Tensor:
        return self.feature_maps.features(slices, self.compute.chunk_size)

    def _explain(
        self, prepared: Prepared, slices: Tensor, features: Tensor, probabilities: list[float]
    ) -> evidence.Evidence | None:
        if not self.explain:
            return None
        label = None if self.card.normal_class else probabilities.index(max(probabilities))
        margins, rows = evidence.slice_margins(self.network, features, label).topk(
            min(evidence.SHOWN_SLICES, len(slices))
        )
        cams = evidence.grad_cam(self.network, self.feature_maps(slices[rows]), label)
        name = "disease" if label is None else self.card.classes[label]
        return evidence.draw_evidence(prepared, rows.tolist(), evidence.heat_maps(cams, slices[rows]), margins, name)
