"""The paper's table: each method's scores over repeats, and paired tests against the first method."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from custom.evaluation.pages import write_page
from custom.files import csv_bytes, write_bytes

Repeats = Mapping[str, Mapping[str, Any]]  # a repeat's name to its metrics.json
SCORES = ("precision", "recall", "f1")


class Summary(NamedTuple):
    """One score of one method. `gain` over the reference has a 95% interval, and a two-sided paired t-test."""

    repeats: int
    mean: float
    sd: float | None
    gain: float | None = None
    gain_low: float | None = None
    gain_high: float | None = None
    p: float | None = None


def summarise(own: Mapping[str, float], reference: Mapping[str, float] | None = None) -> Summary:
    values = list(own.values())
    summary = Summary(len(values), float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None)
    gains = [own[repeat] - score for repeat, score in (reference or {}).items() if repeat in own]
    if len(gains) < 2 or math.isclose(min(gains), max(gains), abs_tol=1e-12):  # a t-test needs some spread
        return summary._replace(gain=float(np.mean(gains)) if gains else None)
    test = stats.ttest_1samp(gains, 0)
    low, high = test.confidence_interval()
    return summary._replace(
        gain=float(np.mean(gains)), gain_low=float(low), gain_high=float(high), p=float(test.pvalue)
    )


def comparison_table(results: Mapping[str, Repeats]) -> dict[str, dict[tuple[str, str], Summary]]:
    """By method, then by (class, score). The class "" is the mean over classes."""
    scores = {method: _by_score(repeats) for method, repeats in results.items()}
    first = next(iter(scores))
    return {
        method: {key: summarise(own, None if method == first else scores[first].get(key)) for key, own in found.items()}
        for method, found in scores.items()
    }


def write_comparison(folder: Path, results: Mapping[str, Repeats], trials: Sequence[Mapping[str, Any]] = ()) -> None:
    """`trials`: the rows of a sweep."""
    table = comparison_table(results)
    rows = [(method, *key, *summary) for method, found in table.items() for key, summary in found.items()]
    write_bytes(folder / "comparison.csv", csv_bytes([("method", "class", "score", *Summary._fields), *rows]))
    if trials:
        write_bytes(folder / "sweep.csv", csv_bytes([list(trials[0]), *(list(row.values()) for row in trials)]))
    else:
        (folder / "sweep.csv").unlink(missing_ok=True)
    samples = {method: next(iter(repeats.values())) for method, repeats in results.items()}
    write_page(
        folder / "comparison.html", "comparison.html", table=table, samples=samples, trials=trials, scores=SCORES
    )


def _by_score(repeats: Repeats) -> dict[tuple[str, str], dict[str, float]]:
    found: dict[tuple[str, str], dict[str, float]] = {}
    for repeat, metrics in repeats.items():
        for key, value in _scores(metrics):
            found.setdefault(key, {})[repeat] = value
    return found


def _scores(metrics: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], float]]:
    yield ("", "f1"), metrics["macro_f1"]
    for name, own in metrics["per_class"].items():
        if own["support"]:
            yield from (((name, score), own[score]) for score in SCORES)
