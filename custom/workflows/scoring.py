"""Score a folder with a trained model."""

import hashlib
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from custom import __version__, processes
from custom.data.discovery import scans_to_score
from custom.data.preprocessing import Prepared, ScanPreprocessing
from custom.data.scan import Scan
from custom.engines.compute import Compute
from custom.engines.scorer import ScanScorer
from custom.errors import InputError
from custom.evaluation.predictions import Prediction, reconcile
from custom.evaluation.scan_report import write_report
from custom.files import digest
from custom.handlers.journal import Journal
from custom.networks.model_file import ModelCard, ModelFile
from custom.paths import as_path, input_path
from custom.workflows.folders import claim, keep_earlier

logger = logging.getLogger(__name__)
RESULTS = ("predictions.csv", "report.html", "metrics.json")


class ScoringJob:
    """The scans of a folder, and the journal of those already scored into the output folder.

    Under torchrun only the leader looks at the folder and has a journal. It tells the others what is `pending`.
    """

    pending: list[Scan]

    def __init__(
        self,
        dataset_dir: Any,
        output_dir: Any,
        model: ModelFile,
        card: ModelCard,
        preprocessing: ScanPreprocessing,
        compute: Compute,
        report: bool,
    ) -> None:
        self.output, self.card, self.report = as_path("output_dir", output_dir), card, report
        self.given, self.preprocessing, self.leads, self.pending = dataset_dir is not None, preprocessing, False, []
        if not self.given:  # a program may look at the workflow before it names the scans
            return
        location = input_path("dataset_dir", dataset_dir, self.output)
        if (self.output / "settings.json").exists():
            raise InputError(f"{self.output} holds the results of a training run. Choose another --output_dir.")
        self.leads = processes.leads()
        if self.leads:
            self._open_journal(location, model, compute)
        self.pending = processes.from_leader(self.journal.pending if self.leads else [])

    def attach(self, engine: Any) -> None:
        if self.leads:
            self.journal.attach(engine)

    def _open_journal(self, location: Path, model: ModelFile, compute: Compute) -> None:
        self.lock = claim(self.output)
        self.root, scans = self.find(location)

        with model.path.open("rb") as stream:
            weights = hashlib.file_digest(stream, "sha1").hexdigest()
        settings = repr(self.preprocessing), compute.bfloat16, self.card.calibration
        recipe = digest(__version__, weights, location, type(self).__name__, *settings)
        store = self.output / ".journal" / f"{recipe}.sqlite"
        if not store.exists():
            self._set_aside_other_results()
        for summary_file in RESULTS[1:]:  # they would describe an earlier state of predictions.csv
            (self.output / summary_file).unlink(missing_ok=True)
        self.journal = Journal(store, self.output / "predictions.csv", scans, self.card.classes, self.root, self.report)
        if reused := sum(row.scan.rejection is None for row in self.journal.predictions()):
            logger.info("Continuing: %d scan(s) are unchanged, and %d are left.", reused, len(self.journal.pending))

    def find(self, location: Path) -> tuple[Path, list[Scan]]:
        return scans_to_score(location, self.card.takes)

    def prepare(self, scan: Scan) -> Prepared:
        return self.preprocessing(scan, self.card.takes)

    def sum_up(self, predictions: list[Prediction]) -> None:
        if self.report:
            write_report(self.output / "report.html", predictions, self.journal.evidence, self.card, self.root)

    def _set_aside_other_results(self) -> None:
        keep_earlier(self.output, RESULTS)
        for file in self.output.glob(".journal/*"):
            file.unlink()


def score(job: ScoringJob, scorer: ScanScorer) -> None:
    if not job.given:
        raise InputError("Give --dataset_dir, the folder of scans to score.")
    if job.pending:
        scorer.run()
    processes.leave()
    if not job.leads:
        return
    job.journal.write_table()
    predictions = job.journal.predictions()
    job.sum_up(predictions)
    counts = Counter(row.status for row in reconcile(predictions))
    written = ", ".join(str(job.output / name) for name in RESULTS if (job.output / name).exists())
    logger.info("%s.", ", ".join(f"{counts[status]} {status}" for status in ("ok", "review", "skipped", "failed")))
    logger.info("Results, which may hold patient data: %s", written)
    job.journal.database.close()
    job.lock.release()
