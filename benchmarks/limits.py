"""Time the rejection of an input that just exceeds each limit, under a memory limit."""

import sys
import time

from benchmarks.measurement import read_peak_mib, set_memory_limit
from benchmarks.reporting import print_header, print_row
from featurestream.warmup import compile_kernels
from tests.jobs.harness import JobHarness
from tests.jobs.limit_cases import CASES, is_limit_reported

MAX_MEMORY_BYTES = 2 * 2**30
MAX_REJECTION_DURATION = 1


def main():
    compile_kernels()
    set_memory_limit(MAX_MEMORY_BYTES)
    has_failure = False
    print_header("Limit", "Maximum", "Time to reject")
    for limit, build_case in CASES.items():
        harness = JobHarness(validate=False)
        case = build_case()
        harness.send_records(case.within_limit)
        start_time = time.perf_counter()
        events = harness.send_records(case.over_limit)
        duration = time.perf_counter() - start_time
        is_rejected = is_limit_reported(events, limit, case)
        has_failure |= not is_rejected or duration >= MAX_REJECTION_DURATION
        result = f"{1000 * duration:.1f} ms" if is_rejected else "NOT REJECTED"
        print_row(limit.unit, f"{case.job_maximum or limit.maximum:,}", result)
    print(f"\nPeak memory: {read_peak_mib():,.0f} MiB.")
    sys.exit(has_failure)


if __name__ == "__main__":
    main()
