"""Transformations of a seeded mixed table that must not change any decision."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestream import Stream
from featurestream.columns import as_target
from featurestream.job_config import resolve_job_config
from featurestream.settings import METHODS

ROW_COUNT = 200

pytestmark = pytest.mark.parametrize(
    ("method", "kind"),
    [(name, kind) for name, spec in METHODS.items() for kind in spec.target_kinds],
)
seeds = st.integers(0, 10**6)
few_examples = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def make_mixed_table(rng, kind):
    factors = rng.normal(size=(ROW_COUNT, 3))
    values = factors @ (rng.normal(size=(3, 24)) * (rng.random((3, 24)) < 0.4))
    X = pd.DataFrame(values + rng.normal(size=values.shape)).add_prefix("c")
    for name in X.columns[::4]:
        X[name] = pd.cut(X[name], [-99, -0.6, 0.4, 99], labels=["low", "mid", "high"])
    X[X.columns[2::5]] = X[X.columns[2::5]].mask(rng.random((ROW_COUNT, 5)) < 0.15)
    score = factors.sum(axis=1) + rng.normal(size=ROW_COUNT) / 2
    classes = np.digitize(score, [-1, 1])
    y = {"number": score, "classes": classes, "labels": (factors + score[:, None] > 0.5) * 1}[kind]
    return X, y


def run_method(method, kind, X, y):
    stream = Stream(resolve_job_config(as_target(y, kind), method))
    return [
        (decision.type, decision.feature, decision.reason, decision.given)
        for decision in [*stream.add_columns(X), *stream.finish()]
    ]


@few_examples
@given(seeds)
def test_decisions_are_invariant_to_row_order(method, kind, seed):
    rng = np.random.default_rng(seed)
    X, y = make_mixed_table(rng, kind)
    order = rng.permutation(ROW_COUNT)
    assert run_method(method, kind, X.iloc[order], y[order]) == run_method(method, kind, X, y)


@few_examples
@given(seeds)
def test_decisions_are_invariant_to_category_and_class_names(method, kind, seed):
    rng = np.random.default_rng(seed)
    X, y = make_mixed_table(rng, kind)
    renamed = X.copy()
    for name in X.columns[::4]:
        categories = rng.permutation(["a", "b", "c"])
        renamed[name] = X[name].cat.rename_categories(categories).astype("str")
    renamed_y = y if kind == "number" else rng.permutation([7, -1, 3])[y]
    assert run_method(method, kind, renamed, renamed_y) == run_method(method, kind, X, y)


@few_examples
@given(seeds)
def test_decisions_are_invariant_to_column_offset_and_scale(method, kind, seed):
    rng = np.random.default_rng(seed)
    X, y = make_mixed_table(rng, kind)
    transformed = X.copy()
    for name in X.select_dtypes("number"):
        transformed[name] = (X[name] + rng.uniform(-1e4, 1e4)) * 10 ** rng.uniform(-50, 50)
    assert run_method(method, kind, transformed, y) == run_method(method, kind, X, y)
