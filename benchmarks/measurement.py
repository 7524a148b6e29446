"""Measure time and memory. The memory functions require Linux with glibc."""

import ctypes
import math
import multiprocessing
import re
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

ROUND_COUNT = 6
ROUND_DURATION = 0.03
MAX_TOTAL_DURATION = 0.75


def read_clocks():
    """Return the wall time and the process's CPU time, as an array that supports subtraction."""
    return np.array([time.perf_counter(), time.process_time()])


def time_functions(*functions, clock=time.process_time):
    """Return the minimum duration of each function, in seconds.

    Calls are interleaved, so that background load affects all functions alike. A function is not
    called again once its total duration exceeds `MAX_TOTAL_DURATION`.
    """
    minimums = [math.inf] * len(functions)
    totals = [0.0] * len(functions)
    for _ in range(ROUND_COUNT):
        for index, function in enumerate(functions):
            limit = min(totals[index] + ROUND_DURATION, MAX_TOTAL_DURATION)
            while totals[index] < limit:
                start_time = clock()
                function()
                duration = clock() - start_time
                minimums[index] = min(minimums[index], duration)
                totals[index] += duration
    return minimums


def run_in_subprocess(function, *arguments, initializer=None):
    """Return the result of `function(*arguments)`, computed in a new interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer) as pool:
        return pool.submit(function, *arguments).result()


def read_resident_mib(pid="self"):
    return _read_status_mib("VmRSS", pid)


def read_peak_mib(pid="self"):
    return _read_status_mib("VmHWM", pid)


def measure_added_mib(function):
    """Return the peak increase in resident memory during a call of `function`."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    initial_mib = read_resident_mib()
    function()
    return max(read_peak_mib() - initial_mib, 0)


def set_memory_limit(max_bytes):
    """Limit writable memory. RLIMIT_AS is unsuitable: the libraries alone map 1.8 GB."""
    resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))


def require_agreement(is_equal, subject):
    """Exit if two implementations of the same computation gave different results."""
    if not is_equal:
        raise SystemExit(f"results differ: {subject}")


def _read_status_mib(field, pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024
