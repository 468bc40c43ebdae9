"""Score a folder with a trained model: inference, and evaluation when the folder has labels."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

from custom.data.discovery import find_scans
from custom.data.labels import LabelledSet, read_labelled_set
from custom.data.scan import Scan
from custom.engines.scorer import ScanScorer
from custom.errors import InputError
from custom.evaluation.predictions import write_predictions
from custom.files import write_json
from custom.networks.model_file import ModelCard
from custom.workflows.command_line import as_path, input_path
from custom.workflows.evaluation import class_indices, measure, summary
from custom.workflows.folders import claim, keep_earlier

logger = logging.getLogger(__name__)


class ScoringJob:
    """The scans to score, and where the results go."""

    def __init__(self, dataset_dir: Any, output_dir: Any, card: ModelCard, labelled: bool) -> None:
        if dataset_dir is None:
            raise InputError("Give --dataset_dir, the folder of scans to score.")
        self.output = as_path("output_dir", output_dir)
        location = input_path("dataset_dir", dataset_dir, self.output)
        self.lock = claim(self.output)
        self.labelled: LabelledSet | None = None
        if labelled:
            self.labelled = read_labelled_set(location)
            class_indices(self.labelled.cases, card)
            self.root: Path = self.labelled.root
            self.scans: list[Scan] = [case.scan for case in self.labelled.cases]
        else:
            self.root = location if location.is_dir() else location.parent
            self.scans = find_scans(location, single_images=lambda folder: card.takes == "slices")
        if not self.scans:
            raise InputError(f"{location} holds no DICOM, NIfTI or slice images. Check the path.")


def score(job: ScoringJob, scorer: ScanScorer) -> None:
    scorer.run()
    predictions = scorer.state.predictions
    keep_earlier(job.output, ["predictions.csv", "metrics.json"])
    write_predictions(job.output / "predictions.csv", predictions, scorer.card.classes, job.root)
    if job.labelled is not None:
        metrics = measure(job.labelled.cases, predictions, scorer.card)
        write_json(job.output / "metrics.json", metrics)
        logger.info("%s", summary(metrics))
    counts = ", ".join(f"{count} {status}" for status, count in Counter(row.status for row in predictions).items())
    logger.info("%s. Results, which may hold patient data: %s", counts, job.output / "predictions.csv")
    job.lock.release()
