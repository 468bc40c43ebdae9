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
    calibration = Calibration()
    if data.calibration is not None:
        encoder, reserved = FastEncoder(network.encoder, compute.bfloat16), data.calibration

        @torch.no_grad()
        def outputs(cases: CachedCases, rows: list[int]) -> tuple[np.ndarray, np.ndarray]:
            logits, means = [], []
            for batch in (cases.batch([row]).to(compute.device) for row in rows):
                features = encoder.features(batch.slices, compute.chunk_size)
                logits.append(network.head(features, batch.lengths)[0])
                means.append(features.mean(dim=0))
            return torch.stack(logits).cpu().numpy(), torch.stack(means).cpu().numpy()

        sample = np.random.default_rng(0).permutation(len(data.train))[:MOST_SCANS]
        typical = TypicalFeatures.fit(outputs(data.train, sample.tolist())[1])
        logits, means = outputs(reserved, list(range(len(reserved))))
        patients = np.unique([case.patient for case in reserved.data], return_inverse=True)[1]
        calibration = Calibration.fit(
            logits, typical.distances(means), reserved.labels.numpy(), patients, typical, card
        )
    return with_calibration(card, replace(calibration, target_sensitivity=target_sensitivity))


def with_calibration(card: ModelCard, calibration: Calibration) -> ModelCard:
    if not calibration.typical:
        logger.warning("This model will give every scan `review`: %s.", *calibration.doubts(0, 0, False))
    return replace(card, calibration=asdict(calibration))
