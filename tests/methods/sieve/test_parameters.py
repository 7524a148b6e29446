"""``model``, ``keep``, ``min_features``, ``sample_weight`` and ``baseline``."""

import numpy as np
import pandas as pd
import pytest

from featurestream import Sieve
from featurestream.errors import InputError


@pytest.mark.parametrize(
    ("row_count", "label_count", "expected", "other"),
    [(499, 1, "linear", "boosted"), (500, 1, "boosted", "linear"), (500, 2, "linear", "boosted")],
)
def test_auto_model_depends_on_rows_and_target(rng, row_count, label_count, expected, other):
    X = rng.normal(size=(row_count, 10))
    y = (X[:, :label_count] + rng.normal(size=(row_count, label_count)) > 0).squeeze()
    evidence = {
        model: Sieve(model=model).fit(X, y).summary_.evidence for model in ("auto", expected, other)
    }
    assert evidence["auto"] == evidence[expected] != evidence[other]


def test_only_the_boosted_model_selects_a_periodic_effect(rng):
    X = rng.uniform(-1, 1, size=(1000, 10))
    y = np.cos(4 * np.pi * X[:, 6]) + rng.normal(size=1000)
    assert Sieve(model="boosted").fit(X, y).selected_ == ["x6"]
    assert Sieve(model="linear").fit(X, y).selected_ == []


def test_only_the_linear_model_selects_transforms_of_a_kept_column(rng):
    hours = rng.integers(24, size=1500)
    X = pd.DataFrame({"hour": hours, "log": np.log1p(hours), "cube": hours**3})
    X["temperature"] = rng.normal(size=1500)
    peaks = sum(np.exp(-np.square(hours - peak) / 4) for peak in (8, 18))
    y = peaks + 0.2 * X.temperature + rng.normal(scale=0.2, size=1500)
    assert Sieve(keep=["hour"], model="boosted").fit(X, y).selected_ == ["hour", "temperature"]
    assert {"log", "cube"} & set(Sieve(keep=["hour"], model="linear").fit(X, y).selected_)


def test_min_features_adds_the_best_insignificant_columns(rng, model):
    X = rng.normal(size=(400, 30))
    y = X[:, 9] + rng.normal(size=400)
    evidence = Sieve(min_features=3, model=model).fit(X, y).summary_.evidence
    assert evidence[0].feature == "x9"
    assert [decision.reason for decision in evidence] == ["core", "min-features", "min-features"]
    assert all(decision.log10_adjusted_p > np.log10(0.05) for decision in evidence[1:])


def test_min_features_selects_the_nearest_miss_among_noise(rng, model):
    X, y = rng.uniform(size=(200, 50)), rng.uniform(size=200)
    closest = np.argmax(np.abs(np.corrcoef(X.T, y)[-1, :-1]))
    assert Sieve(min_features=1, model=model).fit(X, y).selected_ == [f"x{closest}"]


def test_min_features_has_no_effect_on_a_larger_selection(rng):
    X = rng.normal(size=(300, 20))
    y = X[:, :3].sum(axis=1) + rng.normal(size=300)
    assert list(Sieve(min_features=2).fit(X, y).decisions_) == list(Sieve().fit(X, y).decisions_)


def test_min_features_never_selects_a_constant_column(rng):
    X = np.c_[np.ones(100), rng.normal(size=(100, 2))]
    assert set(Sieve(min_features=5).fit(X, rng.normal(size=100)).selected_) == {"x1", "x2"}


def test_min_features_above_max_features_is_rejected(rng):
    with pytest.raises(InputError, match="min_features"):
        Sieve(max_features=2, min_features=3).start(rng.normal(size=100))


def test_sample_weight_determines_which_rows_matter(rng, model):
    X = rng.normal(size=(1000, 10))
    is_recent = rng.random(1000) < 0.5
    y = np.where(is_recent, X[:, 1], X[:, 8]) + rng.normal(size=1000) / 2
    for rows, expected in (is_recent, "x1"), (~is_recent, "x8"):
        weights = np.where(rows, 1, 1e-4)
        assert Sieve(model=model).fit(X, y, sample_weight=weights).selected_ == [expected]


def test_rows_of_zero_weight_are_excluded(rng, model):
    X = rng.normal(size=(500, 10))
    y = X[:, 1] + rng.normal(size=500)
    rows = rng.random(500) < 0.7
    weighted = Sieve(model=model).fit(X, y, sample_weight=4.0 * rows).summary_
    expected = Sieve(model=model).fit(X[rows], y[rows]).summary_
    assert (weighted.rows, weighted.selected) == (rows.sum(), expected.selected)
    assert weighted.evidence[0].score == pytest.approx(expected.evidence[0].score)


def test_unequal_sample_weights_do_not_admit_noise(rng, model):
    selections = []
    for _ in range(20):
        X, y = rng.normal(size=(500, 50)), rng.random(500) < 0.5
        weights = rng.lognormal(sigma=1.5, size=500)
        selections.append(Sieve(model=model).fit(X, y, sample_weight=weights).selected_)
    assert sum(map(bool, selections)) <= 3


def test_baseline_excludes_the_effects_that_it_already_has(rng, model):
    X = rng.normal(size=(1000, 20))
    baseline = 2 * X[:, 0] + np.abs(2 * X[:, 1])
    y = baseline + X[:, 2] + rng.normal(size=1000)
    assert set(Sieve(model=model).fit(X, y).selected_) == {"x0", "x1", "x2"}
    assert Sieve(model=model).fit(X, y, baseline=baseline).selected_ == ["x2"]


@pytest.mark.parametrize("class_count", [2, 3])
def test_baseline_may_be_class_probabilities(rng, model, class_count):
    X = rng.normal(size=(1000, 20))
    odds = np.exp(X[:, :class_count] * np.arange(class_count) * 1.5)
    baseline = odds / odds.sum(axis=1, keepdims=True)
    y = rng.multinomial(1, baseline).argmax(axis=1)
    X[:, 10] += y == 0
    assert Sieve(alpha=0.01, model=model).fit(X, y, baseline=baseline).selected_ == ["x10"]


def test_start_takes_the_same_row_metadata_as_fit(rng, model):
    X = rng.normal(size=(400, 20))
    y = X[:, :2].sum(axis=1) + rng.normal(size=400)
    groups, weights = rng.integers(100, size=400), rng.uniform(0.5, 2, 400)
    metadata = {"groups": groups, "sample_weight": weights, "baseline": X[:, 0]}
    selector = Sieve(model=model).fit(X, y, **metadata)
    stream = Sieve(model=model).start(y, **metadata)
    assert [*stream.add_columns(X), *stream.finish()] == list(selector.decisions_)
    assert selector.selected_ == ["x1"]
