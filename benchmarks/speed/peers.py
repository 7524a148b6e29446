"""Time whole selections against fastcan, mrmrs and f_classif, at the same feature count."""

from functools import partial

import mrmrs
import numpy as np
import polars as pl
from fastcan import FastCan
from sklearn.feature_selection import f_classif

from benchmarks.measurement import measure_added_mib, require_agreement, time_functions
from benchmarks.public_sets import MULTI_LABEL, SINGLE_LABEL, to_matrices
from benchmarks.reporting import format_milliseconds, format_ratio, print_header, print_row
from benchmarks.speed.inputs import generate_inputs
from featurestream import OSLGC, ConInd, Sieve
from featurestream.columns import as_table, as_target
from tests.oracles.oslgc import run_oslgc

COMPARISON_TITLES = "Features", "featurestream", "fastcan", "mrmrs", "Ratio"
WIDE_SETS = "colon", "prostate", "leukemia", "arcene"
# Two edges of the label graph have equal weights, and rounding breaks the tie differently.
SETS_WITH_TIES = ("birds",)


def build_peer_calls(X, y, feature_count):
    """Return the calls of fastcan and, unless `y` is multi-label, of mrmrs.

    Neither accepts missing values, categories or sparse input. The conversion is not timed.
    """
    dense = np.nan_to_num(X if isinstance(X, np.ndarray) else as_table(X).to_block().values.T)
    kind = as_target(y).kind
    targets = y[:, np.newaxis] == np.unique(y)[1:] if kind == "classes" else y
    calls = [partial(FastCan(feature_count, verbose=0).fit, dense, targets.astype(np.float64))]
    if kind != "labels":
        task = "regression" if kind == "number" else "classification"
        calls.append(partial(mrmrs.mrmr, pl.DataFrame(dense), pl.Series(y), feature_count, task))
    return calls


def compare_with_peers(selector, X, y):
    """Return the cells for `COMPARISON_TITLES`, and the calls that were timed."""
    feature_count = max(len(selector.fit(X, y).selected_), 1)
    calls = [partial(selector.fit, X, y), *build_peer_calls(X, y, feature_count)]
    durations = time_functions(*calls)
    cells = [*map(format_milliseconds, durations), *[""] * (3 - len(durations))]
    return [feature_count, *cells, format_ratio(min(durations[1:]) / durations[0])], calls


def compare_on_inputs(rng):
    caption = "Linear Sieve and its peers, in ms, and the memory that each adds, in MiB:"
    print_header("Input", "Shape", *COMPARISON_TITLES, "Memory", caption=caption)
    for name, data in generate_inputs(rng):
        cells, calls = compare_with_peers(Sieve(model="linear"), *data)
        memory = " / ".join(f"{measure_added_mib(call):.0f}" for call in calls)
        print_row(name, data.format_shape(), *cells, memory)


def compare_with_oracle(name, X, Y):
    """Time OSLGC against the tests' NumPy implementation of the same algorithm."""
    selector = OSLGC()
    Y = Y.astype(np.int64)
    oracle_runs = []
    durations = time_functions(
        partial(selector.fit, X, Y), lambda: oracle_runs.append(run_oslgc(X, Y))
    )
    expected = [
        f"x{index}" for decision_type, index, _ in oracle_runs[0] if decision_type == "selected"
    ]
    if name not in SETS_WITH_TIES:
        require_agreement(selector.selected_ == expected, f"OSLGC on {name}")
    print_row(name, *map(format_milliseconds, durations), format_ratio(durations[1] / durations[0]))


def compare_on_public_sets(_rng):
    datasets = {}
    for name, public_set in SINGLE_LABEL.items():
        X, Y = to_matrices(public_set.load())
        datasets[name] = X, (Y[:, 0] == Y[0, 0]).astype(int)

    print_header("Set", *COMPARISON_TITLES, "f_classif", caption="ConInd, in ms:")
    for name, (X, y) in datasets.items():
        cells, _ = compare_with_peers(ConInd(), X, y)
        print_row(name, *cells, format_milliseconds(*time_functions(partial(f_classif, X, y))))

    print_header("Set", *COMPARISON_TITLES, caption="Linear Sieve, up to 25 features, in ms:")
    for name in WIDE_SETS:
        cells, _ = compare_with_peers(Sieve(25, model="linear"), *datasets[name])
        print_row(name, *cells)

    print_header("Set", "featurestream", "NumPy", "Ratio", caption="OSLGC, in ms:")
    for name in "business", "birds", "scene":
        compare_with_oracle(name, *to_matrices(MULTI_LABEL[name].load()))
