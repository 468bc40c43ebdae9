"""Calibrate and save a model whose head was fitted to labelled cases."""

from pathlib import Path

import numpy as np

from custom.data.marks import recognised, remembered
from custom.engines.episode_tuner import EpisodeTuner
from custom.evaluation.calibration import Calibration
from custom.evaluation.familiarity import TypicalFeatures
from custom.evaluation.predictions import judge, write_predictions
from custom.networks.model_file import ModelCard, save_model
from custom.workflows.calibrating import with_calibration
from custom.workflows.few_shot_data import FewShotData


def save_with_predictions(
    tuner: EpisodeTuner,
    data: FewShotData,
    logits: np.ndarray,
    distances: np.ndarray,
    typical: TypicalFeatures | None,
    folder: Path,
) -> None:
    """`logits` [cases, classes] and `distances` [cases] are from when each case was held out."""
    found, rows, seen = data.found, np.flatnonzero(data.folds >= 0), remembered(data.seen, data.marks)
    shape, preprocessing = tuner.network.settings, data.preprocessing.settings()
    card = ModelCard(found.classes, found.normal_class, found.takes, found.phantom, shape, preprocessing, seen)
    new = (data.folds >= 0) & ~recognised(tuner.network.encoder.seen_with_labels, data.marks, data.patients.tolist())
    held_out = logits[new], distances[new], data.labels[new], data.patients[new]
    calibration = Calibration.fit(*held_out, typical, card) if new.any() else Calibration()
    save_model(folder / "model.pt", tuner.network, with_calibration(card, calibration))
    scans, cache = data.cases.scans, data.cases.cache
    predictions = [judge(scans[row], cache(scans[row]), logits[row], distances[row], card, calibration) for row in rows]
    write_predictions(folder / "predictions.csv", predictions, card.classes, found.target.root)
