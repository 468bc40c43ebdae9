"""The engine of validation, evaluation and inference alike."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from monai.engines import Evaluator, IterationEvents

from custom import processes
from custom.data.scan import Scan
from custom.engines.predictor import Predictor
from custom.evaluation.predictions import Prediction
from custom.parallel import default_threads, map_ahead


class ScanScorer(Evaluator):
    """Each iteration's output is the `Prediction` of the next of `scans`. Processes share them out.

    Args:
        workers: scans in flight at once, which overlaps reading with the network. They share torch's threads.
    """

    def __init__(
        self, predictor: Predictor, scans: Sequence[Scan], workers: int | None = None, handlers: Sequence[Any] = ()
    ) -> None:
        super().__init__(predictor.compute.device, scans, val_handlers=handlers, decollate=False)
        self.predictor, self.scans = predictor, scans
        self.workers = max(1, min(workers or default_threads(), len(scans)))

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.predictor.network.eval()
        threads = torch.get_num_threads()

        def share_threads() -> None:
            torch.get_num_threads()  # a thread's first use of torch would undo the next line
            torch.set_num_threads(max(1, threads // self.workers))

        self._results: Iterator[Prediction] = processes.shared_out(
            lambda scans: map_ahead(self.predictor, scans, self.workers, share_threads), self.scans
        )
        try:
            with closing(self._results):  # type: ignore[type-var]
                super().run(global_epoch)
        finally:
            torch.set_num_threads(threads)

    def predict(self) -> list[Prediction]:
        """Run, and return every prediction."""
        rows: list[Prediction] = []
        with self.add_event_handler(IterationEvents.MODEL_COMPLETED, lambda: rows.append(self.state.output)):
            self.run()
        return rows

    def _iteration(self, engine: Any, scan: Any) -> Any:
        self.state.output = next(self._results)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output
