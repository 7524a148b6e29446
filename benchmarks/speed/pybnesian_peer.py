"""Time pybnesian on one case of `independence`: `python pybnesian_peer.py CASE.npz`.

pybnesian has no build for the Python that featurestream requires, so this script runs under an
older interpreter and imports nothing from the project. It prints its results as JSON.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
import pybnesian

MIN_TOTAL_DURATION = 0.18


def create_test(values, is_categorical):
    """Return pybnesian's test on the columns `values`, which are named by index."""
    frame = pd.DataFrame({str(index): column for index, column in enumerate(values)})
    if not is_categorical:
        return pybnesian.LinearCorrelation(frame)
    # pybnesian rejects Arrow's large_string, to which pandas converts its own string type.
    levels = pd.Index([str(code) for code in range(values.max() + 1)], dtype=object)
    return pybnesian.MutualInformation(frame.apply(pd.Categorical.from_codes, categories=levels))


def build_query(index, given_count):
    """Return the arguments that test column `index` against column 0, given the next columns."""
    given = [str(index + offset) for offset in range(1, given_count + 1)]
    return str(index), "0", *(given if given_count < 2 else [given])


def time_queries(function, queries):
    """Return the minimum CPU time of a pass over `queries`."""
    durations = []
    while sum(durations) < MIN_TOTAL_DURATION:
        start_time = time.process_time()
        for query in queries:
            function(*query)
        durations.append(time.process_time() - start_time)
    return min(durations)


def main():
    case = np.load(sys.argv[1])
    test = create_test(case["values"], case["is_categorical"])
    given_count = int(case["given_count"])
    queries = [build_query(index, given_count) for index in range(1, case["test_count"] + 1)]
    duration = time_queries(getattr(test, str(case["timed_method"])), queries)
    compute_result = test.mi if case["is_categorical"] else test.pvalue
    results = [compute_result(*query) for query in queries]
    json.dump({"duration": duration, "results": results}, sys.stdout)


if __name__ == "__main__":
    main()
