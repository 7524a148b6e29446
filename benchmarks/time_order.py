"""Measure the false positive rate and the power of the correction for autocorrelated rows."""

import numpy as np
from scipy.signal import lfilter

from benchmarks.reporting import print_header, print_row
from featurestream import Sieve
from featurestream.columns import as_table, as_target
from featurestream.methods.candidate_set import compute_marginal_log10_p
from featurestream.settings import IndependenceSettings

BURN_IN_LENGTH = 200
TARGETS = {
    "continuous": lambda y: y,
    "balanced classes": lambda y: y > np.median(y),
    "rare class": lambda y: y > np.quantile(y, 0.9),
}


def generate_ar1_series(rng, row_count, column_count, coefficient=0.95):
    """Return independent AR(1) series as columns, without their burn-in."""
    innovations = rng.normal(size=(column_count, row_count + BURN_IN_LENGTH))
    return lfilter([1], [1, -coefficient], innovations)[:, BURN_IN_LENGTH:].T


def compute_rejection_rate(X, y, time_ordered):
    """Return the fraction of columns whose marginal test rejects independence at 0.05."""
    settings = IndependenceSettings(time_ordered=time_ordered)
    log10_p = compute_marginal_log10_p(as_table(X).to_block(), as_target(y), settings)
    return np.mean(log10_p <= np.log10(0.05))


def measure_null_rates(row_count, target, run_count, time_ordered=True, coefficient=0.95):
    """Return the test's false positive rate, and the fraction of empty Sieve selections."""
    rejection_rates = []
    is_empty = []
    for seed in range(run_count):
        series = generate_ar1_series(np.random.default_rng(seed), row_count, 201, coefficient)
        X, y = series[:, 1:], TARGETS[target](series[:, 0])
        rejection_rates.append(compute_rejection_rate(X, y, time_ordered))
        is_empty.append(not Sieve(time_ordered=time_ordered).fit(X, y).selected_)
    return np.mean(rejection_rates), np.mean(is_empty)


def measure_power(row_count, run_count, time_ordered):
    """Return the power of the test and of Sieve on independent rows.

    The effect sizes give each a power of about 0.5, where a loss is easiest to detect.
    """
    detections = []
    for seed in range(run_count):
        y, *noise = np.random.default_rng(seed).normal(size=(21, row_count))
        weak, strong = (np.transpose(noise + y * z / row_count**0.5) for z in (2, 3))
        X = np.c_[strong[:, 0], np.transpose(noise[1:])]
        selected = Sieve(minimal=True, time_ordered=time_ordered).fit(X, y).selected_
        detections.append([compute_rejection_rate(weak, y, time_ordered), "x0" in selected])
    return np.mean(detections, axis=0)


def main():
    row_counts = 500, 2000
    cases = [("AR(1) at 0.95", 0.95, target) for target in TARGETS]
    cases.append(("Random walks", 1, "continuous"))
    rate_titles = "False positive rate", "Empty Sieve selections"
    print_header("Series", "Target", "Rows", "`time_ordered`", *rate_titles)
    for series, coefficient, target in cases:
        for row_count in row_counts:
            for time_ordered in True, False:
                rates = measure_null_rates(row_count, target, 100, time_ordered, coefficient)
                cells = (f"{rate:.1%}" for rate in rates)
                print_row(series, target, f"{row_count:,}", time_ordered, *cells)

    print_header("Independent rows", "`time_ordered`", "Power of the test", "Power of Sieve")
    for row_count in row_counts:
        for time_ordered in True, False:
            powers = measure_power(row_count, 400, time_ordered)
            print_row(f"{row_count:,}", time_ordered, *(f"{power:.3f}" for power in powers))


if __name__ == "__main__":
    main()
