"""Run a configured trainer to the end, score the test split once, and publish the results."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from custom.engines.predictor import FastPredictor
from custom.engines.scorer import ScanScorer
from custom.engines.target_trainer import TargetTrainer
from custom.engines.three_level_trainer import ThreeLevelTrainer
from custom.evaluation.predictions import write_predictions
from custom.files import csv_bytes, digest, write_bytes, write_json
from custom.handlers.checkpoints import BestModel, Resume
from custom.handlers.tracking import Tracker
from custom.networks import ScanClassifier
from custom.networks.model_file import ModelFile
from custom.workflows.evaluation import measure, summary
from custom.workflows.folders import TrainingFolders
from custom.workflows.settings import TrainingSettings
from custom.workflows.training_data import TrainingData

logger = logging.getLogger(__name__)


def build_trainer(three_level: dict[str, Any], **common: Any) -> TargetTrainer:
    """The config disables the source learner for a method that uses no source data."""
    return ThreeLevelTrainer(**three_level, **common) if three_level.get("source") else TargetTrainer(**common)


def fingerprint(
    settings: TrainingSettings, data: TrainingData, networks: Sequence[ScanClassifier | None], parts: Sequence[Any]
) -> str:
    """Runs that agree in settings, data, starting weights and configured `parts` continue one another."""
    start = hashlib.sha1()
    for network in filter(None, networks):
        for value in network.encoder.state_dict().values():
            start.update(value.cpu().numpy().tobytes())
    described = [repr(part) for part in (*networks, *parts)]
    return digest(settings.model_dump(), data.fingerprint, start.hexdigest(), described)


def train(
    trainer: TargetTrainer,
    resume: Resume,
    best: BestModel,
    tracker: Tracker,
    data: TrainingData,
    settings: TrainingSettings,
    folders: TrainingFolders,
    workspace: Path,
) -> Path:
    """Return the path of the trained model."""
    try:
        data.write_split(workspace / "split.csv")
        write_json(workspace / "settings.json", settings.model_dump())
        if not resume.finished:
            trainer.run()
        if trainer.state.epoch < trainer.state.max_epochs:
            logger.info("The losses converged after epoch %d.", trainer.state.epoch)
        if isinstance(trainer, ThreeLevelTrainer) and data.source is not None:
            weights = zip(data.source.data, trainer.weights.values.tolist(), strict=True)
            rows = [(case.name, case.label, f"{weight:.6f}") for case, weight in weights]
            write_bytes(workspace / "source_weights.csv", csv_bytes([("path", "label", "weight"), *rows]))
        metrics = _score_test_split(trainer, best, data, workspace)
        figures = {f"test/{name}": metrics[name] for name in metrics["intervals"]}
        tracker.log_metrics({**figures, "best_epoch": best.epoch}, trainer.state.epoch)
        tracker.client.log_dict(tracker.run_id, metrics, "metrics.json")
        model = folders.publish(workspace, best.card.phantom)
    except BaseException as error:
        tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    tracker.end("FINISHED")
    folders.release(workspace)
    subject = "Phantom test split" if best.card.phantom else "Test split"
    logger.info("%s, with the model of epoch %d: %s", subject, best.epoch, summary(metrics))
    logger.info("Model: %s\nResults, which may hold patient data: %s\n%s", model, folders.output, tracker.how_to_open())
    return model


def _score_test_split(trainer: TargetTrainer, best: BestModel, data: TrainingData, workspace: Path) -> dict[str, Any]:
    network, cases = trainer.target.network, data.test.data
    ModelFile(best.path).load_into(network)
    predictor = FastPredictor(network, best.card, data.test.cache, trainer.compute, explain=False)
    predictions = ScanScorer(predictor, data.test.scans).predict()
    write_predictions(workspace / "predictions.csv", predictions, best.card.classes, data.root)
    metrics = measure(cases, predictions, best.card)
    write_json(workspace / "metrics.json", metrics)
    return metrics
