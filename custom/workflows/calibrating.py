"""Calibrate a trained model on the patients that were reserved for it."""

import logging
from dataclasses import asdict, replace

import numpy as np
import torch

from custom.data.batches import CachedCases
from custom.engines.compute import Compute
from custom.evaluation.calibration import Calibration
from custom.evaluation.familiarity import MOST_SCANS, TypicalFeatures
from custom.networks import ScanClassifier
from custom.networks.fast_form import FastEncoder
from custom.networks.model_file import ModelCard
from custom.workflows.training_data import TrainingData

logger = logging.getLogger(__name__)


def calibrated(
    network: ScanClassifier, card: ModelCard, data: TrainingData, compute: Compute, target_sensitivity: float | None
) -> ModelCard:
    calibration, reserved = Calibration(), data.calibration
    if reserved is not None and len(rows := np.flatnonzero(~reserved.among(network.encoder.seen_with_labels))):
        sample = np.random.default_rng(0).permutation(len(data.train))[:MOST_SCANS]
        typical = TypicalFeatures.fit(_outputs(network, data.train, sample, compute)[1])
        logits, features = _outputs(network, reserved, rows, compute)
        truth, patients = reserved.labels.numpy()[rows], reserved.patients()[rows]
        calibration = Calibration.fit(logits, typical.distances(features), truth, patients, typical, card)
    return with_calibration(card, replace(calibration, target_sensitivity=target_sensitivity))


def with_calibration(card: ModelCard, calibration: Calibration) -> ModelCard:
    if not calibration.typical:
        logger.warning("This model will give every scan `review`: %s.", *calibration.doubts(0, 0, False))
    return replace(card, calibration=asdict(calibration))


@torch.no_grad()
def _outputs(
    network: ScanClassifier, cases: CachedCases, rows: np.ndarray, compute: Compute
) -> tuple[np.ndarray, np.ndarray]:
    """Logits [N, classes] and mean slice features [N, D], through the encoder that scoring uses."""
    encoder, logits, means = FastEncoder(network.encoder, compute.bfloat16), [], []
    for batch in (cases.batch([row]).to(compute.device) for row in rows.tolist()):
        features = encoder.features(batch.slices, compute.chunk_size)
        logits.append(network.head(features, batch.lengths)[0])
        means.append(network.summary(features))
    return torch.stack(logits).cpu().numpy(), torch.stack(means).cpu().numpy()
