"""Measure work in a process of its own, so that its peak memory is its own too."""

import multiprocessing
import os
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor


def whole_process(arguments, cwd):
    """Seconds and peak resident MB of a command that must succeed. The peak is never under this process's own size."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([str(word) for word in arguments], cwd=cwd, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        log.seek(0)
        assert status == 0, log.read()
        return seconds, usage.ru_maxrss / 1024


def in_a_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
