"""Silencing a library's import never silences the run."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

from tuner.core.libraries import quiet_torchao


def test_threads_that_overlap_leave_the_log_as_it_was():
    def quietly(seconds):
        with quiet_torchao():
            time.sleep(seconds)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(quietly, [0.02, 0.05]))  # the second starts within the first, and ends after it
    assert logging.root.manager.disable == logging.NOTSET
