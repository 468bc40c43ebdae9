"""Work on several items at once, in order, without running far ahead."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

MAX_THREADS = 8  # beyond this, the threads wait for the interpreter lock
# Any other kind of process spends seconds on imports, and only Linux forks safely.
FORK = multiprocessing.get_context("fork") if sys.platform == "linux" else None


def default_threads() -> int:
    cores = os.process_cpu_count() or 1
    return min(-(-cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))), MAX_THREADS)  # torchrun's processes share them


def map_ahead[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, start: Callable[[], None] | None = None
) -> Iterator[Result]:
    """Like `map`. `start` runs once in each thread."""
    pool = ThreadPoolExecutor(threads, initializer=start)
    try:
        yield from pool.map(function, items, buffersize=4 * threads)
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Iterator[Result]]:
    """For work without torch."""
    count = min(default_threads(), len(items) // 2)
    if not FORK or count < 2 or multiprocessing.current_process().daemon:
        yield map(function, items)
    else:
        pool = ProcessPoolExecutor(count, FORK, _die_with_parent)
        try:
            yield pool.map(function, items)
        finally:
            pool.shutdown(cancel_futures=True)


def loader_processes(count: int) -> dict[str, Any]:
    """Arguments for a torch `DataLoader`, which starts its workers anew each epoch."""
    return {"num_workers": count, "multiprocessing_context": FORK if count else None}


def _die_with_parent() -> None:
    """An orphan would wait for ever, and hold the lock on a killed run's folder."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
