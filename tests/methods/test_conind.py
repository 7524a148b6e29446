"""ConInd against its oracle and reference selections, and the pool's growth and test budget."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import networks
from benchmarks.public_sets import SINGLE_LABEL
from featurestream import ConInd, InputError, Stream
from featurestream.columns import as_target
from featurestream.errors import LimitError
from featurestream.job_config import resolve_job_config
from featurestream.limits import Budget, Limit
from tests.oracles.conind import run_conind
from tests.oracles.independence import (
    compute_fisher_z,
    compute_fisher_z_p,
    compute_g_squared,
    compute_g_squared_p,
)


def make_numeric_data(seed, row_count=150, column_count=30):
    """Return noisy mixtures of five latent factors, so that many features are redundant."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, 5))
    loadings = rng.normal(size=(5, column_count)) * (rng.random((5, column_count)) < 0.4)
    X = factors @ loadings + 0.5 * rng.normal(size=(row_count, column_count))
    y = factors.sum(axis=1) + 0.5 * rng.normal(size=row_count)
    return X, (y > 0).astype(float) if seed % 2 else y


def make_categorical_data(seed, row_count, level_count):
    X, y = make_numeric_data(2 * seed, row_count, column_count=14)
    codes = np.floor(stats.rankdata(X, "ordinal", axis=0) * level_count / (row_count + 1))
    return codes, np.digitize(y, [-1, 1])


def make_high_cardinality_data():
    """Return eight noisy, rounded copies of the target, with about 60 levels each."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=400)
    values = np.round(12 * (y[:, np.newaxis] + 0.7 * rng.normal(size=(400, 8))))
    return pd.DataFrame(values).add_prefix("x").astype("category"), as_target(y)


def parse_index(name):
    return int(name.removeprefix("x"))


def summarize_decisions(selector):
    return [
        (decision.type, parse_index(decision.feature), tuple(map(parse_index, decision.given)))
        for decision in selector.decisions_
    ]


def assert_evidence(selector, X, y, compute_score, compute_p):
    for decision in selector.decisions_:
        columns = X[:, parse_index(decision.feature)], y, X.T[[*map(parse_index, decision.given)]]
        assert decision.score == pytest.approx(compute_score(*columns), rel=1e-5, abs=1e-6)
        assert decision.p_value == pytest.approx(compute_p(*columns), rel=1e-2)


@pytest.mark.parametrize("seed", range(12))
def test_fisher_z_decisions_match_oracle(seed):
    X, y = make_numeric_data(seed)
    settings = {"alpha": [0.05, 0.2, 0.01][seed % 3], "max_given": 1 + seed % 4}
    selector = ConInd(**settings).fit(X, y)
    assert summarize_decisions(selector) == run_conind(X, y, compute_fisher_z_p, **settings)
    assert_evidence(selector, X, y, compute_fisher_z, compute_fisher_z_p)


@pytest.mark.parametrize(
    ("seed", "row_count", "level_count"),
    [(0, 300, 2), (1, 64, 2), (2, 400, 3), (3, 120, 3), (4, 900, 9)],
)
def test_g_squared_decisions_match_oracle(seed, row_count, level_count):
    def compute_score(*columns):
        return compute_g_squared(*columns)[0]

    X, y = make_categorical_data(seed, row_count, level_count)
    selector = ConInd(test="g2", max_given=2).fit(X, y)
    assert summarize_decisions(selector) == run_conind(X, y, compute_g_squared_p, max_given=2)
    assert_evidence(selector, X, y, compute_score, compute_g_squared_p)


def test_numeric_column_against_three_classes_matches_anova():
    y = np.arange(90) % 3
    x = (y == 1) + np.random.default_rng(0).normal(size=90)
    (decision,) = ConInd().start(y).add("x", x)
    expected = stats.f_oneway(*(x[y == code] for code in range(3)))
    assert (decision.type, decision.test) == ("selected", "wilks")
    assert (decision.score, decision.p_value) == pytest.approx(tuple(expected), rel=1e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1.7e9), (1e-200, 0), (1e200, 0), (-1, 0)])
def test_decisions_are_invariant_to_offset_scale_and_sign(scale, offset):
    X, y = make_numeric_data(0)
    expected = summarize_decisions(ConInd().fit(X, y))
    assert summarize_decisions(ConInd().fit(X * scale + offset, y)) == expected


def test_copy_of_member_is_redundant():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 200))
    decisions = ConInd().start(a + b + noise).add_columns({"a": a, "b": b, "copy": a})
    assert [(decision.reason, decision.given) for decision in decisions] == [
        ("relevant", ()),
        ("relevant", ()),
        ("redundant", ("a",)),
    ]


def test_too_few_rows_error_states_minimum_row_count():
    with pytest.raises(InputError, match="at least 7 rows"):
        ConInd().start([0, 1, 0, 1])


@pytest.mark.parametrize("name", SINGLE_LABEL)
def test_selections_match_reference(public_data, name):
    expected = json.loads((public_data.parent / "expected.json").read_text())["conind"][name]
    dataset = SINGLE_LABEL[name].load(public_data)
    stream = ConInd().start(dataset.target)
    stream.add_columns(dataset.features)
    assert stream.get_selected_positions() == expected


def test_pool_grows_with_candidate_set():
    X = np.linalg.qr(np.random.default_rng(0).normal(size=(800, 45)))[0]
    y = X.sum(axis=1)
    selector = ConInd(max_given=1).fit(X, y)
    assert len(selector.selected_) == 45
    assert summarize_decisions(selector) == run_conind(X, y, compute_fisher_z_p, max_given=1)


@pytest.mark.parametrize(("network", "min_f1"), [("alarm", 0.93), ("child", 0.92)])
def test_g_squared_recovers_parents_and_children(public_data, network, min_f1):
    samples, graph = networks.read_network(public_data, network)
    neighbors = networks.find_parents_and_children(graph)
    assert networks.compute_mean_f1(ConInd(test="g2"), samples, neighbors) >= min_f1


def test_expensive_tests_count_as_several_in_budget():
    X, target = make_high_cardinality_data()
    config = resolve_job_config(target, "conind", budget=Budget(tests=Limit("tests", 2000)))
    # Eight columns need at most 8 * 2**7 tests, which is within the budget if each counts once.
    Stream(config).add_columns(X.astype(float))
    with pytest.raises(LimitError, match="tests exceed the maximum of 2,000"):
        Stream(config).add_columns(X)


def test_test_count_is_independent_of_gram_cache_and_selection_reads(tmp_path):
    X, target = make_high_cardinality_data()
    config = resolve_job_config(target, "conind")
    uninterrupted, resumed = Stream(config), Stream(config)
    for name in X:
        uninterrupted.add_columns(X[[name]])
        uninterrupted.summary()
        resumed.add_columns(X[[name]])
        resumed.save(tmp_path / "stream")
        resumed = Stream.load(tmp_path / "stream")
    assert resumed.summary() == uninterrupted.summary()
