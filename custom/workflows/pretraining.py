"""Gather unlabelled slices, run momentum contrast on them, and publish the encoder."""

import logging
from pathlib import Path

from torch import nn

from custom.data.batches import CachedSlices
from custom.data.cache import Entry, ScanCache
from custom.data.discovery import scans_to_score
from custom.data.marks import remembered
from custom.data.preprocessing import ScanPreprocessing
from custom.engines.contrast_trainer import ContrastTrainer
from custom.errors import InputError
from custom.files import digest, write_json
from custom.handlers.checkpoints import Resume
from custom.networks.model_file import ModelCard, save_model
from custom.workflows.folders import TrainingFolders
from custom.workflows.preparation import fill_cache, report_left_out
from custom.workflows.runs import Run

logger = logging.getLogger(__name__)
MIN_SLICES = 16


class UnlabelledData:
    """Every CT slice in the folder, of any part of the body. What cannot be read is left out and listed."""

    def __init__(self, folders: TrainingFolders, preprocessing: ScanPreprocessing) -> None:
        folders.generate_if_asked()
        root, scans = scans_to_score(folders.dataset, takes="slices")
        cache = ScanCache(folders.cache, preprocessing, expect="any CT")
        paired = list(zip(scans, fill_cache(scans, cache), strict=True))
        report_left_out([f"{scan.name(root)}: {why}" for scan, why in paired if not isinstance(why, Entry)], "The set")
        scans = [scan for scan, entry in paired if isinstance(entry, Entry)]
        self.entries = [entry for _, entry in paired if isinstance(entry, Entry)]
        self.slices = CachedSlices(scans, [entry.slices for entry in self.entries], cache)
        if len(self.slices) < MIN_SLICES:
            raise InputError(f"{folders.dataset} has {len(self.slices)} CT slices. Pre-training needs {MIN_SLICES}.")
        logger.info("%d slices.", len(self.slices))
        self.phantom = any(scan.phantom for scan in scans)
        self.fingerprint = digest([entry.content for entry in self.entries])


def pretrain(trainer: ContrastTrainer, resume: Resume, data: UnlabelledData, run: Run | None = None) -> Path | None:
    """Return the path of the encoder's file. Under torchrun, only the leader has a `run`."""
    if run is None:
        resume.finish(trainer)
        return None

    def work() -> str:
        resume.finish(trainer)
        encoder = trainer.network.encoder
        seen = remembered(encoder.seen, (entry.marks for entry in data.entries))
        shape, preprocessing = {"backbone": encoder.name}, data.slices.cache.preprocessing.settings()
        card = ModelCard([], None, "slices", data.phantom, shape, preprocessing, seen)
        save_model(run.workspace / "model.pt", nn.ModuleDict({"encoder": encoder}), card)
        write_json(run.workspace / "metrics.json", {**trainer.state.metrics, "slices": len(data.slices)})
        return "Pre-training is done. Pass the model as --encoder to train.json or fewshot.json."

    return run.complete(work)
