"""Count the trials in which Sieve selects the expected columns of ordinary synthetic data.

A trial passes if every expected column is selected, and at most one other. If no column is
expected besides the kept ones, no other may be selected.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.reporting import create_parser, print_header, print_row
from benchmarks.time_order import generate_ar1_series
from featurestream import Sieve

TRIAL_COUNT = 20


class Case(NamedTuple):
    """`expected` holds column indices, including those of the kept columns."""

    X: Any
    y: np.ndarray
    expected: set[int]
    constructor_parameters: Mapping[str, Any] = {}
    fit_parameters: Mapping[str, Any] = {}


def add_noise(rng, values, scale=1.0):
    return values + rng.normal(scale=scale, size=values.shape)


def make_linear(rng):
    X = rng.normal(size=(400, 60))
    return Case(X, add_noise(rng, X[:, [4, 31, 57]] @ [1, -0.8, 0.6], 0.7), {4, 31, 57})


def make_target_outliers(rng):
    case = make_linear(rng)
    case.y[rng.choice(len(case.y), 2, replace=False)] = 1e6, -5e4
    return case


def make_feature_outliers(rng):
    case = make_linear(rng)
    case.X[rng.choice(len(case.y), 3, replace=False), [4, 31, 57]] = -1e4, 1e30, 99_999
    return case


def make_infinite_values(rng):
    case = make_linear(rng)
    case.X[rng.choice(len(case.y), 4, replace=False), [4, 4, 31, 10]] = np.inf * np.r_[1, -1, 1, 1]
    return case


def make_sentinel_values(rng):
    """5% of each column is -999, independently of the target."""
    case = make_linear(rng)
    case.X[rng.random(case.X.shape) < 0.05] = -999
    return case


def make_heteroscedastic_null(rng):
    """Every column correlates with the target's variance, and none with its mean."""
    log_scale = rng.normal(scale=0.7, size=(900, 1))
    X = np.exp(add_noise(rng, log_scale.repeat(120, axis=1), 0.6))
    return Case(X, rng.normal(scale=np.exp(log_scale[:, 0])), set())


def make_entity_null(rng, entities, noise_scale):
    """Each row is a noisy copy of its entity's row, and the target is constant in an entity."""
    entity_count = entities.max() + 1
    X = add_noise(rng, rng.normal(size=(entity_count, 120))[entities], noise_scale)
    return Case(X, (rng.random(entity_count) < 0.4)[entities], set())


def make_repeated_rows_null(rng):
    return make_entity_null(rng, np.arange(220).repeat(4), noise_scale=0)


def make_variable_runs_null(rng):
    return make_entity_null(rng, np.arange(160).repeat(rng.geometric(0.2, 160)), noise_scale=0.5)


def make_declared_groups_null(rng):
    groups = rng.integers(130, size=900)
    case = make_entity_null(rng, groups, noise_scale=0.4)
    return case._replace(fit_parameters={"groups": groups})


def make_variable_runs_effect(rng):
    case = make_variable_runs_null(rng)
    case.X[case.y, 17] += 1.6
    return case._replace(expected={17})


def make_oversampled_minority(rng):
    """The 50 rows of the minority class are resampled until the classes are balanced."""
    X = rng.normal(size=(430, 90))
    X[:50, 62] -= 1.4
    rows = rng.permutation(np.concatenate([np.arange(430), rng.choice(50, 330)]))
    return Case(X[rows], rows < 50, {62})


def make_autocorrelated_null(rng):
    series = generate_ar1_series(rng, 800, 81, 0.96)
    return Case(series[:, :-1], series[:, -1], set())


def make_random_walks_null(rng):
    walks = rng.normal(size=(600, 61)).cumsum(axis=0)
    return Case(walks[:, :-1], walks[:, -1], set())


def make_step_target_null(rng):
    """The target changes class once, and the columns drift independently of it."""
    return Case(generate_ar1_series(rng, 700, 50, 0.98), np.arange(700) >= 250, set())


def make_sorted_by_class(rng):
    X = rng.normal(size=(150, 200))
    y = np.arange(3).repeat(50)
    X[:, 140] += 0.9 * y
    return Case(X, y, {140})


def make_sorted_by_number(rng):
    case = make_linear(rng)
    rows = case.y.argsort()
    return case._replace(X=case.X[rows], y=case.y[rows])


def make_informative_missingness(rng):
    """10% of each column is missing at random. Column 22 is missing more often in one class."""
    X = rng.normal(size=(700, 40))
    y = rng.random(700) < 0.5
    X[rng.random(X.shape) < 0.1] = np.nan
    X[y & (rng.random(700) < 0.4), 22] = np.nan
    return Case(X, y, {22})


def make_corrupted_copies(rng):
    """Every third column equals column 35 in a random 55% of the rows."""
    X = rng.normal(size=(1500, 72))
    is_copied = rng.random(X.shape) < 0.55 * (np.arange(72) % 3 == 0)
    return Case(np.where(is_copied, X[:, [35]], X), add_noise(rng, X[:, 35], 0.6), {35})


def make_periodic_effect(rng):
    """The target is higher on one day of each week, and column 13 is the day of the month."""
    X = rng.integers(28, size=(1500, 30))
    return Case(X, add_noise(rng, X[:, 13] % 7 == 3, 0.4), {13})


def make_distant_interaction(rng):
    """Neither factor has a marginal effect, and more columns separate them than Sieve buffers."""
    X = rng.uniform(-1, 1, size=(1200, 1000))
    return Case(X, add_noise(rng, X[:, 40] * X[:, 950], 0.1), {40, 950})


def make_high_cardinality_category(rng):
    codes = rng.integers(1200, size=7000)
    X = pd.DataFrame(rng.normal(size=(7000, 8)), columns=list("abcdefgh"))
    X["f"] = pd.Categorical(codes)
    return Case(X, add_noise(rng, rng.normal(size=1200)[codes], 0.9), {5})


def make_sample_weights(rng):
    """Columns 0 to 2 determine the target only in the rows that have a negligible weight."""
    X = rng.normal(size=(900, 40))
    is_negligible = rng.random(900) < 0.6
    y = add_noise(rng, np.where(is_negligible, X[:, :3].sum(axis=1), X[:, 25]), 0.6)
    weights = np.where(is_negligible, 1e-4, rng.uniform(0.5, 2, 900))
    return Case(X, y, {25}, fit_parameters={"sample_weight": weights})


def make_baseline(rng):
    """The baseline already has the effects of columns 0 to 2, and lacks that of column 33."""
    X = rng.normal(size=(700, 50))
    baseline = X[:, :3] @ [1.5, -1, 1]
    y = add_noise(rng, baseline + 0.5 * X[:, 33], 0.7)
    return Case(X, y, {33}, fit_parameters={"baseline": baseline})


def make_transforms_of_kept_column(rng):
    """The target peaks at hours 8 and 18. The hour's logarithm and cube add nothing to a tree."""
    hours = rng.integers(24, size=1500)
    X = np.column_stack([hours, np.log1p(hours), hours**3, rng.normal(size=(1500, 20))])
    demand = sum(np.exp(-np.square(hours - peak) / 4) for peak in (8, 18))
    return Case(X, add_noise(rng, demand, 0.2), {0}, {"keep": [0], "model": "boosted"})


CASES = {
    make_case.__name__.removeprefix("make_"): make_case
    for make_case in (
        make_linear,
        make_target_outliers,
        make_feature_outliers,
        make_infinite_values,
        make_sentinel_values,
        make_heteroscedastic_null,
        make_repeated_rows_null,
        make_variable_runs_null,
        make_declared_groups_null,
        make_variable_runs_effect,
        make_oversampled_minority,
        make_autocorrelated_null,
        make_random_walks_null,
        make_step_target_null,
        make_sorted_by_class,
        make_sorted_by_number,
        make_informative_missingness,
        make_corrupted_copies,
        make_periodic_effect,
        make_distant_interaction,
        make_high_cardinality_category,
        make_sample_weights,
        make_baseline,
        make_transforms_of_kept_column,
    )
}


def run_trial(name, seed):
    """Return whether Sieve passes the case `name` on the data that `seed` generates."""
    case = CASES[name](np.random.default_rng(seed))
    selector = Sieve(**case.constructor_parameters)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        selector.fit(case.X, case.y, **case.fit_parameters)
    selected = set(selector.get_support(indices=True))
    max_extra_count = 1 if case.expected.difference(selector.keep or ()) else 0
    return case.expected <= selected and len(selected - case.expected) <= max_extra_count


def main():
    parser = create_parser(__doc__, CASES)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first trial")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + TRIAL_COUNT)
    print_header("Case", f"Passes out of {TRIAL_COUNT}")
    for name in options.sections:
        print_row(f"`{name}`", sum(run_trial(name, seed) for seed in seeds))


if __name__ == "__main__":
    main()
