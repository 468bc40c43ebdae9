"""Preprocess the scans of a run into its cache, and audit them."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from tqdm import tqdm

from custom import processes
from custom.data.cache import Entry, ScanCache
from custom.data.labels import Case
from custom.data.scan import Failed, Rejected, Scan
from custom.errors import InputError, listed
from custom.evaluation.audit import Audit, examine
from custom.parallel import map_in_processes

logger = logging.getLogger(__name__)


def fill_cache(scans: Sequence[Scan], cache: ScanCache) -> list[Entry | Rejected]:
    def fill(some: Sequence[Scan]) -> Iterator[Entry | Rejected]:
        with map_in_processes(partial(_filled, cache), some) as entries:
            yield from entries

    filling: Iterable[Entry | Rejected] = processes.shared_out(fill, scans)
    if processes.leads():
        filling = tqdm(filling, "Preprocessing", len(scans), unit=" scans", delay=2, leave=False)
    return list(filling)


def _filled(cache: ScanCache, scan: Scan) -> Entry | Rejected:
    try:
        return cache.fill(scan)
    except Rejected as rejection:
        return type(rejection)(str(rejection))  # without the traceback, which holds pixels


def usable_cases(cases: list[Case], classes: list[str], cache: ScanCache, title: str) -> tuple[list[Case], list[Entry]]:
    """The cases that can be learned from, with their entries. An unreadable scan or an empty class stops the run."""
    paired = list(zip(cases, fill_cache([case.scan for case in cases], cache), strict=True))
    refuse_unreadable([f"{case.name}: {why}" for case, why in paired if isinstance(why, Failed)], title)
    report_left_out([f"{case.name}: {why}" for case, why in paired if isinstance(why, Rejected)], title)
    usable = [(case, entry) for case, entry in paired if isinstance(entry, Entry)]
    require_classes([case for case, _ in usable], classes)
    return [case for case, _ in usable], [entry for _, entry in usable]


def require_classes(cases: Sequence[Case], classes: Sequence[str]) -> None:
    if empty := sorted(set(classes) - {case.label for case in cases}):
        raise InputError(f"Class {empty[0]!r} has no usable scans. Add some or remove the class.")


def audited(
    cases: Sequence[Case], cache: ScanCache, examples: Sequence[Case] = (), source_cache: ScanCache | None = None
) -> Audit:
    source = [examine(case, source_cache(case.scan)) for case in examples] if source_cache else []
    audit = Audit([examine(case, cache(case.scan)) for case in cases], source)
    logger.info("%s", audit.text())
    return audit


def report_left_out(reasons: list[str], title: str) -> None:
    if reasons:
        logger.warning("%s has %d item(s) that are left out:%s", title, len(reasons), listed(reasons))


def refuse_unreadable(problems: list[str], title: str) -> None:
    if problems:
        raise InputError(f"{title} has unreadable scans. Copy them again or remove them:{listed(problems)}")
