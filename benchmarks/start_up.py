"""Time the commands' start-up against an import of NumPy and a minimal Faust app."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from typing import NamedTuple

from benchmarks.reporting import create_parser, print_header, print_row

NUMPY_BASELINE = '`python -c "import numpy"`'
FAUST_BASELINE = "A minimal Faust app"


class Case(NamedTuple):
    python_arguments: list[str]
    baseline: str | None = None
    exit_code: int = 0


def build_cases(state_directory):
    command = ["-m", "featurestream"]
    return {
        NUMPY_BASELINE: Case(["-c", "import numpy"]),
        "`--help`": Case([*command, "--help"], NUMPY_BASELINE),
        "A usage error": Case([*command, "run", "--no-such-option"], NUMPY_BASELINE, exit_code=2),
        FAUST_BASELINE: Case(["-m", "benchmarks.faust_peers", "bare", state_directory]),
        "`run sample:wdbc`": Case([*command, "run", "sample:wdbc"], FAUST_BASELINE),
        "`select sample:wdbc`": Case([*command, "select", "sample:wdbc"], FAUST_BASELINE),
    }


def read_child_cpu_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_case(case):
    """Return the wall time, the CPU time, and whether the process reported a compilation."""
    start_time = time.perf_counter()
    start_cpu_time = read_child_cpu_time()
    result = subprocess.run(
        [sys.executable, *case.python_arguments], capture_output=True, text=True
    )
    if result.returncode != case.exit_code:
        raise RuntimeError(f"{case} exited with {result.returncode}:\n{result.stderr}")
    wall_time = time.perf_counter() - start_time
    return wall_time, read_child_cpu_time() - start_cpu_time, "Compiling" in result.stderr


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeat_count = parser.parse_args().repeats
    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        cases = build_cases(directory)
        # pip installs bytecode, but other installers and settings may not.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.setdefault("PYTHONPYCACHEPREFIX", directory)
        for case in cases.values():
            run_case(case)  # Fills the bytecode and kernel caches.
        for _ in range(repeat_count):
            for name, case in cases.items():
                runs[name].append(run_case(case))
    medians = {name: statistics.median(run[0] for run in runs[name]) for name in cases}
    print_header("Process", "Wall time", "CPU time", "Ratio", "Runs that compiled")
    for name, case in cases.items():
        _, cpu_times, compilations = zip(*runs[name], strict=True)
        ratio = f"{medians[name] / medians[case.baseline]:.2f}" if case.baseline else ""
        cpu_time = statistics.median(cpu_times)
        print_row(name, f"{medians[name]:.2f} s", f"{cpu_time:.2f} s", ratio, sum(compilations))


if __name__ == "__main__":
    main()
