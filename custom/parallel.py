"""Work on several items at once, in order, without running far ahead."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_THREADS = 8  # beyond this, the threads wait for the interpreter lock


def default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(-(-cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))), MAX_THREADS)  # torchrun's processes share them


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, start: Callable[[], None] | None = None
) -> Iterator[Result]:
    """Like `map`. `start` runs once in each thread."""
    pool, running = ThreadPoolExecutor(threads, initializer=start), deque[Future[Result]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 4 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def map_in_processes(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Iterator[Result]]:
    """For work without torch. Only Linux forks safely, and elsewhere a new process would spend seconds on imports."""
    count = min(default_threads(), len(items) // 2)
    if sys.platform != "linux" or count < 2 or multiprocessing.current_process().daemon:
        yield map(function, items)
    else:
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _die_with_parent)
        try:
            yield pool.map(function, items)
        finally:
            pool.shutdown(cancel_futures=True)


def _die_with_parent() -> None:
    """An orphan would wait for ever, and hold the lock on a killed run's folder."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
