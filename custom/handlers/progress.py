"""A progress bar over the whole run, with the time remaining."""

import logging

from ignite.engine import Engine, Events
from tqdm import tqdm

from custom import processes

logger = logging.getLogger(__name__)
SHOWN = ("loss/source", "loss/target", "loss/validation", "validation/macro_f1", "loss/contrastive", "embedding_spread")


class Progress:
    def __init__(self, title: str, unit: str) -> None:
        self.title, self.unit = title, unit

    def attach(self, engine: Engine) -> None:
        if not processes.leads():
            return
        engine.add_event_handler(Events.STARTED, self._open)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._advance)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)
        engine.add_event_handler(Events.COMPLETED | Events.TERMINATE, self._close)

    def _open(self, engine: Engine) -> None:
        total = (engine.state.max_epochs or 1) * (engine.state.epoch_length or 0)
        self.bar = tqdm(
            desc=self.title, unit=self.unit, total=total, initial=engine.state.iteration, smoothing=0, mininterval=1
        )

    def _advance(self) -> None:
        self.bar.update()

    def _summarise(self, engine: Engine) -> None:
        metrics = engine.state.metrics
        if figures := ", ".join(f"{name} {metrics[name]:.3f}" for name in SHOWN if name in metrics):
            with tqdm.external_write_mode():
                logger.info("Epoch %d of %d: %s", engine.state.epoch, engine.state.max_epochs, figures)

    def _close(self) -> None:
        self.bar.close()
