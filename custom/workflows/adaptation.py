"""`pneumonia-ct adapt`: fit a model to a few labelled cases, and measure whether that helped."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from scipy.stats import binomtest

from custom.data.label_files import plain_form
from custom.engines.episode_tuner import EpisodeTuner
from custom.engines.predictor import Predictor
from custom.engines.scorer import ScanScorer
from custom.errors import InputError
from custom.evaluation.metrics import full_metrics
from custom.files import write_json
from custom.networks import ScanClassifier
from custom.networks.model_file import ModelFile
from custom.workflows.evaluation import class_indices
from custom.workflows.few_shot_data import FewShotData
from custom.workflows.few_shot_model import save_with_predictions
from custom.workflows.found_data import FoundData
from custom.workflows.runs import Run

logger = logging.getLogger(__name__)
MAX_CASES = 2000  # leaving each patient out takes time with the square of their number
Answers = tuple[np.ndarray, np.ndarray, list[str]]  # truth, probabilities, classes


def check_size(found: FoundData) -> None:
    if len(found.target.cases) > MAX_CASES:
        raise InputError(
            f"adapt takes up to {MAX_CASES:,} cases. With more, run train.json with the model as --encoder."
        )


def adapt(old: ModelFile, tuner: EpisodeTuner, data: FewShotData, seed: int, run: Run) -> Path:
    """Return the path of the adapted model."""

    def work() -> str:
        data.write_folds(run.workspace / "split.csv")
        classes = data.found.classes
        old_names, names = set(map(plain_form, old.card.classes)), set(map(plain_form, classes))
        if lost := [name for name in old.card.classes if plain_form(name) not in names]:
            logger.warning("The new model cannot answer %s: --dataset_dir has no such class.", " or ".join(lost))
        if names <= old_names:
            start, before = "the old model", _old_answers(old, tuner, data)
        else:
            untouched = softmax(_leaving_each_out(tuner, data, data.pool.rows), axis=1)
            start, before = "prototypes on the untouched encoder", (data.labels, untouched, classes)

        logits, distances = np.zeros((len(data.labels), len(classes))), np.zeros(len(data.labels))
        for fold in range(data.folds.max() + 1):
            held_out, others = (np.flatnonzero(rows).tolist() for rows in (data.folds == fold, data.folds != fold))
            tuner.tune(data.pool.only(others), (seed, fold + 1))
            logits[held_out] = _leaving_each_out(tuner, data, held_out)
            distances[held_out] = tuner.distances(others, held_out)
        tuner.tune(data.pool, (seed, 0))
        tuner.fit(data.pool.rows)
        save_with_predictions(tuner, data, logits, distances, tuner.typical(data.pool.rows), run.workspace)
        return _report(start, before, (data.labels, softmax(logits, axis=1), classes), data, run)

    return run.complete(work)


def _leaving_each_out(tuner: EpisodeTuner, data: FewShotData, rows: list[int]) -> np.ndarray:
    """Logits [len(rows), classes], each from the prototypes of all other patients."""
    scans, logits = tuner.features(data.pool.rows), np.zeros((len(rows), len(data.found.classes)))
    labels = data.cases.labels.to(scans.device)
    for patient in np.unique(data.patients[rows]):
        own = torch.from_numpy(data.patients == patient)
        tuner.head.fit(scans[~own], labels[~own])
        logits[data.patients[rows] == patient] = tuner.head.scores(scans[own]).cpu().numpy()
    return logits


def _old_answers(old: ModelFile, tuner: EpisodeTuner, data: FewShotData) -> Answers:
    network = ScanClassifier.from_settings(old.card.network)
    old.load_into(network)
    rows = ScanScorer(Predictor(network, old.card, data.cases.cache, tuner.compute), data.cases.scans).predict()
    truth = np.array(class_indices(data.cases.data, old.card))
    return truth, np.array([row.probabilities for row in rows]), old.card.classes


def _report(start: str, before: Answers, after: Answers, data: FewShotData, run: Run) -> str:
    metrics: dict[str, Any] = {"before_is": start, **data.counts, "phantom": run.phantom}
    lines, right = [f"Leave-one-patient-out accuracy, on {data.counts['patients']} patients:"], []
    for moment, (truth, probabilities, classes) in {"before": before, "after": after}.items():
        metrics[moment] = found = full_metrics(truth, probabilities, data.patients, classes)
        right.append(np.bincount(data.patients, probabilities.argmax(axis=1) == truth))
        low, high = found["intervals"]["accuracy"]
        lines.append(f"  {moment:<6} {found['accuracy']:.3f} (95% interval {low:.2f} to {high:.2f})")
        run.tracker.log_metrics({f"{moment}/{name}": found[name] for name in found["intervals"]}, step=0)
    lines[1] += f", by {start}"
    better, worse = int((right[1] > right[0]).sum()), int((right[1] < right[0]).sum())
    write_json(run.workspace / "metrics.json", {**metrics, "patients_better": better, "patients_worse": worse})
    return "\n".join([*lines, f"{better} patient(s) fare better and {worse} worse. {verdict(better, worse)}"])


def verdict(better: int, worse: int) -> str:
    """By a two-sided sign test at 5%."""
    if better == worse or binomtest(better, better + worse).pvalue > 0.05:
        return "That could be chance: there is no evidence that adapting helped."
    return "Adapting helped." if better > worse else "Adapting made it worse: keep the old model, or try --episodes 0."
