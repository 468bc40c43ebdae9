"""Run a configured trainer to the end, calibrate, score the test split once, and publish the results."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor

from custom.engines.final_fit import FinalFit
from custom.engines.predictor import FastPredictor
from custom.engines.scorer import ScanScorer
from custom.engines.source_trainer import SourceTrainer
from custom.engines.target_trainer import TargetTrainer
from custom.engines.three_level_trainer import ThreeLevelTrainer
from custom.engines.weighting import LearnedWeights
from custom.evaluation.evaluation_report import Scored, write_evaluation_report
from custom.evaluation.nearest_source import NearestSource
from custom.evaluation.plots import curves_figure, png, weights_figure
from custom.evaluation.predictions import write_predictions
from custom.files import csv_bytes, write_bytes, write_json
from custom.handlers.checkpoints import BestModel, Resume
from custom.networks.model_file import ModelFile, save_model
from custom.workflows.calibrating import calibrated
from custom.workflows.evaluation import measure, summary
from custom.workflows.runs import Run
from custom.workflows.training_data import TrainingData, write_split

logger = logging.getLogger(__name__)


def build_trainer(
    kind: type[TargetTrainer], with_source: dict[str, Any], three_level: dict[str, Any], **common: Any
) -> TargetTrainer:
    """The config disables the source learner where there is no source to train on."""
    if not with_source.get("source") or not issubclass(kind, SourceTrainer):
        return TargetTrainer(**common)
    return kind(**with_source, **(three_level if issubclass(kind, ThreeLevelTrainer) else {}), **common)


def train(
    trainer: TargetTrainer,
    resume: Resume,
    best: BestModel | None,
    data: TrainingData,
    weights: LearnedWeights,
    report: bool,
    run: Run | None = None,
    final_fit: FinalFit | None = None,
) -> Path | None:
    """Return the path of the trained model. Under torchrun, only the leader has a `run` and a `best`."""
    if run is None or best is None:
        resume.finish(trainer)
        return None

    def work() -> str:
        write_split(run.workspace / "split.csv", data.cases)
        resume.finish(trainer)
        if trainer.state.epoch < trainer.state.max_epochs:
            logger.info("The losses converged after epoch %d.", trainer.state.epoch)
        if data.source is not None:
            weighted = zip(data.source.data, weights.values.tolist(), strict=True)
            rows = [(case.name, case.label, f"{weight:.6f}") for case, weight in weighted]
            write_bytes(run.workspace / "source_weights.csv", csv_bytes([("path", "label", "weight"), *rows]))
        ModelFile(best.path).load_into(trainer.target.network)
        if final_fit is not None:
            final_fit(trainer)
        metrics = _score_test_split(trainer, best, data, weights.values, run, report)
        figures = {f"test/{name}": metrics[name] for name in metrics["intervals"]}
        run.tracker.log_metrics({**figures, "best_epoch": best.epoch}, trainer.state.epoch)
        run.tracker.client.log_dict(run.tracker.run_id, metrics, "metrics.json")
        return f"Test split, with the model of epoch {best.epoch}: {summary(metrics)}"

    return run.complete(work)


def _score_test_split(
    trainer: TargetTrainer, best: BestModel, data: TrainingData, weights: Tensor, run: Run, report: bool
) -> dict[str, Any]:
    network, cases = trainer.target.network, data.test.data
    card = calibrated(network, best.card, data, trainer.compute, run.settings.model_dump()["target_sensitivity"])
    save_model(best.path, network, card)
    predictor = FastPredictor(network, card, data.test.cache, trainer.compute, explain=report)
    rows = ScanScorer(predictor, data.test.scans).predict()
    write_predictions(run.workspace / "predictions.csv", rows, card.classes, data.root)
    scored = Scored(cases, rows, data.test.labels.tolist(), data.test.patients())
    metrics = measure(scored, card, len(cases), seen=data.test.among(network.encoder.seen))
    metrics["unmapped_source_classes"] = data.unmapped
    write_json(run.workspace / "metrics.json", metrics)
    if not report:
        return metrics

    training = {"curves": png(curves_figure(run.tracker.history(), best.epoch)), "best_epoch": best.epoch}
    training["converged"] = trainer.state.epoch < trainer.state.max_epochs
    if data.source is not None:
        nearest = NearestSource(
            lambda slices: predictor.encode(slices.to(trainer.compute.device)), data.test, data.source
        )
        nearest.write(run.workspace / "nearest_source.csv")
        training["nearest_source"] = png(nearest.figure())
        training["source_refused"] = not weights.any()
        if weights.min() < weights.max():
            training["lowest_weights"] = png(weights_figure(data.source, weights.cpu().numpy(), ["Lowest"]))
    evidence, page = {row.scan.identity(): row.evidence for row in rows}, run.workspace / "report.html"
    write_evaluation_report(
        page, scored, metrics, data.audit, rows, lambda scan: evidence[scan.identity()], card, data.root, training
    )
    return metrics
