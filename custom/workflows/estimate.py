"""Tell a CPU user how long training will take, before anything is decoded."""

import logging
import time

import torch

from custom import processes
from custom.data.labels import LabelledSet
from custom.engines.compute import Compute
from custom.networks import ScanClassifier
from custom.workflows.found_data import FoundData
from custom.workflows.settings import TrainingSettings

logger = logging.getLogger(__name__)
TIMED_PIXELS = 8 * 224**2
TANGENT_COST = 2.0  # in forward passes


def announce_duration(
    found: FoundData,
    settings: TrainingSettings,
    compute: Compute,
    network: ScanClassifier,
    source_network: ScanClassifier | None,
) -> None:
    """Time each encoder on a few slices, and multiply by the passes that an epoch makes."""
    if compute.device.type != "cpu" or not network.judges_slices or processes.count() > 1:
        return
    scans, held_out, _ = (len(found.target.cases) * share / sum(settings.split) for share in settings.split)
    scans += held_out * settings.train_on_validation
    depth, steps = _mean_depth(found.target, settings.slices), -(-scans // settings.batch_size)
    batch = scans / steps * (depth + 2 * settings.painted_lesions * bool(network.settings["top_slices"]))
    forward, trained = _seconds_per_slice(network, settings, compute, batch)
    step = batch * trained
    if found.source is not None and source_network is not None:
        examples = min(settings.source_batch_size, len(found.source.cases)) * _mean_depth(found.source, settings.slices)
        anchors = min(examples, settings.ranked_slices) * (source_network.encoder is not network.encoder)
        compared = anchors and min(batch, settings.ranked_slices) + anchors
        source_forward, source_trained = _seconds_per_slice(source_network, settings, compute, max(compared, examples))
        step += anchors * trained + (examples + compared) * source_trained
        if settings.weight_rate:
            step += min(settings.validation_batch_size, held_out) * depth * trained
            step += TANGENT_COST * (compared * forward + examples * source_forward)
    scoring = held_out * _mean_depth(found.target, settings.scored_slices) * forward
    minutes = settings.epochs * (steps * step + scoring) / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{max(minutes, 1):.0f} min"
    advice = " --preset small is sized for a CPU." if settings.preset == "full" else ""
    logger.info("Estimated duration on this CPU: about %s for %d epochs.%s", duration, settings.epochs, advice)


def _mean_depth(labelled: LabelledSet, most: int) -> float:
    return sum(min(case.scan.slice_count, most) for case in labelled.cases) / len(labelled.cases)


def _seconds_per_slice(
    network: ScanClassifier, settings: TrainingSettings, compute: Compute, batch: float
) -> tuple[float, float]:
    """For a forward pass, and for a training pass over `batch` slices."""
    count = max(1, min(TIMED_PIXELS // settings.image_size**2, compute.chunk_size, round(batch)))
    slices = torch.zeros(count, 1, settings.image_size, settings.image_size, dtype=torch.uint8)
    network.train()
    for _ in range(2):  # the first round compiles the kernels
        start = time.perf_counter()
        features = compute.encode(network.encoder, slices)
        forward = time.perf_counter() - start
        features.sum().backward()
        trained = time.perf_counter() - start + (forward if batch > compute.chunk_size else 0)
    network.zero_grad()
    return forward / count, trained / count
