"""Compare selectors on real tables with added distractors, by a boosted model's hold-out R².

Requires LightGBM and FEATURESTREAM_DATA. The added columns follow Cherepanova et al., "A
Performance-Driven Benchmark for Feature Selection in Tabular Deep Learning" (NeurIPS 2023).
"""

import time
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.lightgbm_peer import Samples, select_by_elimination, train_model
from benchmarks.public_sets import TABLES
from benchmarks.reporting import create_parser, print_header, print_row
from featurestream import Sieve
from featurestream.warmup import compile_kernels

MAX_ROW_COUNT = 5000
TRAIN_FRACTION = 0.6
NOISE_COUNT = 300
CORRUPTED_COUNT = 100
MAX_PRODUCT_COUNT = 100
DISTRACTOR_KINDS = "noise", "corrupted"
SCORING_PARAMETERS = {"num_leaves": 15, "learning_rate": 0.08}
SCORING_TREE_COUNT = 150


class Problem(NamedTuple):
    """Each of `column_kinds` is "original", "product" or one of `DISTRACTOR_KINDS`."""

    train: Samples
    test: Samples
    column_kinds: np.ndarray


class Result(NamedTuple):
    r_squared: float
    feature_count: float
    distractor_count: float
    cpu_seconds: float

    def format_cells(self):
        counts = (f"{round(count, 1):g}" for count in (self.feature_count, self.distractor_count))
        return f"{self.r_squared:.3f}", *counts, f"{self.cpu_seconds:.2f}"


def load_samples(name, rng):
    """Return up to `MAX_ROW_COUNT` rows of a table in random order, without constant columns."""
    dataset = TABLES[name].load()
    block = dataset.features.to_block()
    rows = rng.permutation(dataset.target.find_labeled_rows())[:MAX_ROW_COUNT]
    X, y = block.values.T[rows], dataset.target.columns.values[0, rows]
    classes = ()
    if dataset.target.kind == "classes":
        classes, y = np.unique(y, return_inverse=True)
    samples = Samples(X, y, block.categorical, len(classes))
    return samples.select_columns(np.fmax.reduce(X) > np.fmin.reduce(X))


def generate_columns(samples, rng):
    """Yield the kind, the values and the categorical flag of each original and added column."""
    columns, is_categorical = samples.X.T, samples.is_categorical
    for index, values in enumerate(columns):
        yield "original", values, is_categorical[index]
    for index in rng.integers(len(columns), size=NOISE_COUNT):
        yield "noise", rng.permutation(columns[index]), is_categorical[index]
    for index in rng.integers(len(columns), size=CORRUPTED_COUNT):
        is_replaced = rng.random(len(samples.y)) < 0.5
        values = np.where(is_replaced, rng.permutation(columns[index]), columns[index])
        yield "corrupted", values, is_categorical[index]
    pairs = list(combinations(np.flatnonzero(~is_categorical), 2))
    for first, second in rng.permutation(pairs)[:MAX_PRODUCT_COUNT]:
        yield "product", columns[first] * columns[second], False


def build_problem(name, seed):
    rng = np.random.default_rng(seed)
    samples = load_samples(name, rng)
    columns = list(generate_columns(samples, rng))
    rng.shuffle(columns)
    kinds, values, is_categorical = map(np.array, zip(*columns, strict=True))
    samples = samples._replace(X=values.T, is_categorical=is_categorical)
    is_train = np.arange(len(samples.y)) < TRAIN_FRACTION * len(samples.y)
    return Problem(samples.select_rows(is_train), samples.select_rows(~is_train), kinds)


def compute_r_squared(problem, columns):
    """Return the hold-out R² of a model of `columns`. For classes, it is the Brier skill score."""
    if len(columns) == 0:
        return 0.0
    train, test = problem.train.select_columns(columns), problem.test.select_columns(columns)
    model = train_model(train, SCORING_PARAMETERS, SCORING_TREE_COUNT)
    expected = np.eye(test.class_count)[test.y] if test.class_count > 2 else test.y
    mean_squared_error = np.square(model.predict(test.X, num_threads=1) - expected).mean()
    return 1 - mean_squared_error / expected.var(axis=0).mean()


def prepare_originals(problem):
    return lambda: np.flatnonzero(problem.column_kinds == "original")


def prepare_sieve(problem):
    train = problem.train
    X = pd.DataFrame(train.X)
    X = X.astype(dict.fromkeys(X.columns[train.is_categorical], "category")).add_prefix("x")
    selector = Sieve(target_kind="classes" if train.class_count else "number")
    return lambda: selector.fit(X, train.y).get_support(indices=True)


def prepare_peer(problem):
    return lambda: select_by_elimination(problem.train)


# Each function converts the input, and returns the timed call, which returns column indices.
SELECTORS = {
    "The original columns": prepare_originals,
    "Sieve": prepare_sieve,
    "LightGBM with recursive elimination": prepare_peer,
}


def evaluate_selector(prepare_selector, problem):
    select_columns = prepare_selector(problem)
    start_time = time.process_time()
    columns = select_columns()
    cpu_seconds = time.process_time() - start_time
    distractor_count = np.isin(problem.column_kinds[columns], DISTRACTOR_KINDS).sum()
    return Result(compute_r_squared(problem, columns), len(columns), distractor_count, cpu_seconds)


def print_results(selector_name, problems):
    print_header("Table", "R²", "Features", "Distractors", "CPU seconds", caption=selector_name)
    results = []
    for name, problem in problems.items():
        results.append(evaluate_selector(SELECTORS[selector_name], problem))
        print_row(name, *results[-1].format_cells())
    print_row("Mean", *Result(*np.mean(results, axis=0)).format_cells())


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    problems = {name: build_problem(name, seed) for name in TABLES}
    compile_kernels()
    with threadpool_limits(1):
        for selector_name in SELECTORS:
            print_results(selector_name, problems)


if __name__ == "__main__":
    main()
