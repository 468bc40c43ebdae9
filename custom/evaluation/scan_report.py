"""report.html for a scored folder: one self-contained page, most urgent scan first."""

import base64
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

from custom.data.scan import Scan
from custom.evaluation.evidence import Evidence
from custom.evaluation.predictions import Prediction, reconcile
from custom.files import replacing
from custom.networks.model_file import ModelCard


def urgency(row: Prediction, card: ModelCard) -> tuple[int, float]:
    """Lowest first: disease, what needs review, what could not be read, the rest, and what is not a chest."""
    group = {"review": 1, "failed": 2, "ok": 3, "skipped": 4}[row.status]
    if not row.label:
        return group, 0
    if card.normal_class is None:
        return group, max(row.probabilities)
    return group if row.label == card.normal_class else 0, row.probabilities[card.classes.index(card.normal_class)]


def write_report(
    path: Path,
    predictions: Sequence[Prediction],
    evidence_of: Callable[[Scan], Evidence | None],
    card: ModelCard,
    root: Path,
) -> None:
    """Pictures are fetched one row at a time, so memory does not grow with the page."""
    rows = sorted(reconcile(predictions), key=lambda row: urgency(row, card))
    templates = Environment(loader=FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True)
    templates.trim_blocks = templates.lstrip_blocks = True
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    counts = Counter(row.status for row in rows)
    page = templates.get_template("scan_report.html")
    with replacing(path) as stream:
        for part in page.generate(rows=rows, counts=counts, card=card, root=root, evidence_of=evidence_of):
            stream.write(part.encode(errors="backslashreplace"))
