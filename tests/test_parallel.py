import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool

import pytest

from custom.parallel import default_threads, map_in_processes
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux" or default_threads() < 2, reason="nothing is forked here")
KILLED_WHILE_MAPPING = """
import os, time
from custom.parallel import map_in_processes
with map_in_processes(time.sleep, [0.2, 0.2, 90, 90]) as results:
    next(results)
    os.kill(os.getpid(), 9)
"""


def test_a_worker_that_dies_is_an_error_and_not_a_wait():
    with pytest.raises(BrokenProcessPool), map_in_processes(os._exit, [1] * 4) as results:
        list(results)


def test_workers_do_not_outlive_a_killed_run():
    """They share its output, which ends only when all are gone."""
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_MAPPING], cwd=ROOT, capture_output=True, timeout=60)
    assert done.returncode == -9
