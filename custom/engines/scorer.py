"""Score scans one at a time: for validation, evaluation and inference alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import Evaluator, IterationEvents

from custom.data.preprocessing import Prepared
from custom.data.scan import Rejected, Scan
from custom.engines.compute import Compute
from custom.evaluation.predictions import Prediction, judge
from custom.networks import ScanClassifier
from custom.networks.model_file import ModelCard


class ScanScorer(Evaluator):
    """Each iteration's output is a `Prediction`; `state.predictions` has them all, in the order of `scans`."""

    def __init__(
        self,
        network: ScanClassifier,
        card: ModelCard,
        scans: Sequence[Scan],
        prepare: Callable[[Scan], Prepared],
        compute: Compute,
        handlers: Sequence[Any] = (),
    ) -> None:
        super().__init__(compute.device, scans, decollate=False)
        self.network, self.card, self.prepare, self.compute = network.to(compute.device), card, prepare, compute
        self.add_event_handler(Events.STARTED, self._start)
        self._register_handlers(handlers)

    def _start(self) -> None:
        self.state.predictions = []
        self.network.eval()

    @torch.no_grad()
    def _iteration(self, engine: Any, scan: Any) -> Any:
        try:
            prepared = self.prepare(scan)
        except Rejected as rejection:
            self.state.output = Prediction(scan, rejection.status, str(rejection))
        else:
            slices = torch.from_numpy(prepared.pixels)[:, None].to(self.compute.device)
            features = self.compute.encode(self.network.encoder, slices)
            probabilities = self.network.head(features, torch.tensor([len(slices)]))[0].double().softmax(dim=0)
            self.state.output = judge(scan, prepared, probabilities.tolist(), self.card)
        self.state.predictions.append(self.state.output)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output
