"""Save each prediction as it finishes, so that a rerun scores only what is new or changed."""

import json
import sqlite3
from collections.abc import Sequence
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import Any

from ignite.engine import Events

from custom.data.scan import Scan
from custom.errors import InputError
from custom.evaluation.evidence import Evidence
from custom.evaluation.predictions import (
    Prediction,
    answers_by_study,
    csv_row,
    reconciled,
    study_of,
    write_predictions,
)
from custom.files import csv_bytes

STORED = [field.name for field in fields(Prediction) if field.name not in ("scan", "evidence")]


class Journal:
    """An SQLite file holds the results and their pictures; predictions.csv follows it row by row.

    Args:
        store: one file for each model and setting, so that their results cannot mix.
        with_evidence: results that were stored without pictures are scored again.
    """

    def __init__(
        self, store: Path, table: Path, scans: Sequence[Scan], classes: Sequence[str], root: Path, with_evidence: bool
    ) -> None:
        self.store, self.table, self.scans, self.classes, self.root = store, table, scans, classes, root
        store.parent.mkdir(exist_ok=True)
        self.database = sqlite3.connect(store, isolation_level=None)
        self._execute("PRAGMA synchronous = NORMAL")
        self._execute("CREATE TABLE IF NOT EXISTS results (scan TEXT PRIMARY KEY, stamp, facts, caption, slices, heat)")
        # Stamped before reading: a file that changes meanwhile is then scored again by the next run.
        self.stamps = {scan.identity(): scan.stamp() for scan in scans}
        self.results: dict[str, Prediction] = {}
        stored = {scan: rest for scan, *rest in self._execute("SELECT scan, stamp, facts, caption FROM results")}
        for scan in scans:
            stamp, facts, caption = stored.pop(identity := scan.identity(), (None, None, None))
            if scan.rejection is not None:
                self.results[identity] = Prediction(scan, scan.rejection.status, str(scan.rejection))
            elif stamp == self.stamps[identity]:
                row = Prediction(scan, **json.loads(facts))
                if row.status != "failed" and (caption or not (with_evidence and row.label)):
                    self.results[identity] = row
        for gone in stored:
            self._execute("DELETE FROM results WHERE scan = ?", gone)
        self.pending = [scan for scan in scans if scan.identity() not in self.results]
        self.answers = answers_by_study(self.results.values())
        self.write_table()

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.record(engine.state.output))

    def predictions(self) -> list[Prediction]:
        """What has finished, in the order of the scans."""
        return [self.results[key] for scan in self.scans if (key := scan.identity()) in self.results]

    def evidence(self, scan: Scan) -> Evidence | None:
        found = self._execute("SELECT caption, slices, heat FROM results WHERE scan = ?", scan.identity())
        return Evidence(*found[0]) if found and found[0][0] else None

    def write_table(self) -> None:
        write_predictions(self.table, self.predictions(), self.classes, self.root)
        self.overturned, self.rows_at_rewrite = False, len(self.results)

    def record(self, row: Prediction) -> None:
        identity, facts = row.scan.identity(), json.dumps({name: getattr(row, name) for name in STORED})
        pictures = astuple(row.evidence) if row.evidence else (None, None, None)
        self._execute(
            "REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", identity, self.stamps[identity], facts, *pictures
        )
        self.results[identity] = replace(row, evidence=None)
        labels = self.answers.setdefault(study, set()) if row.label and (study := study_of(row.scan)) else set()
        self.overturned |= bool(labels) and row.label not in labels
        labels.add(row.label)
        # Rows already written must not stay `ok`. Waiting for 1% more rows keeps the rewriting linear.
        if self.overturned and len(self.results) >= 1.01 * self.rows_at_rewrite:
            self.write_table()
        else:
            with self.table.open("ab") as stream:
                stream.write(csv_bytes([csv_row(reconciled(row, self.answers), self.classes, self.root)]))

    def _execute(self, statement: str, *values: object) -> list[Any]:
        try:
            return self.database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise InputError(f"{self.store}: {error}. Free some space, or delete it to score afresh.") from error
