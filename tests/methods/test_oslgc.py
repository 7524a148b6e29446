import json
import pickle

import numpy as np
import pytest
from scipy.signal import lfilter

from benchmarks.public_sets import MULTI_LABEL
from featurestream import OSLGC
from tests.oracles import oslgc as oracle

# The paper's Table 1, transposed.
FEATURES = np.array([[1, 1, 0, 0, 1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 1, 0, 1, 1, 0, 1]])
LABELS = np.array(
    [
        [1, 1, 0, 0, 0, 1, 1, 0, 1, 1],
        [0, 0, 1, 1, 0, 0, 1, 1, 1, 0],
        [1, 1, 0, 1, 1, 0, 0, 1, 0, 1],
        [1, 1, 0, 0, 0, 1, 0, 0, 1, 1],
        [0, 0, 1, 1, 0, 1, 0, 0, 0, 1],
        [1, 1, 0, 0, 1, 0, 1, 0, 1, 1],
    ]
)


def make_dataset(seed, row_count=200, column_count=70):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(row_count, 4))
    X = factors @ rng.normal(size=(4, column_count)) + 3 * rng.normal(
        size=(row_count, column_count)
    )
    X[:, ::5] = X[:, ::5] > -2
    Y = factors @ rng.normal(size=(4, 7)) + rng.normal(size=(row_count, 7)) > 1
    return X, Y.astype(int)


def get_label_groups(stream):
    return [[int(name[1:]) for name in group.labels] for group in stream.method.label_groups]


def test_label_groups_match_paper_example_1():
    expected = [[0, 1], [2], [3, 5], [4]]
    assert get_label_groups(OSLGC().start(LABELS.T)) == expected
    assert oracle.find_label_groups(LABELS.T) == expected


@pytest.mark.parametrize(
    ("features", "first_group", "third_group"),
    [([0], 0.771, 0.020), ([1], 0.446, 0.020), ([0, 1], 0.997, 0.171)],
)
def test_group_relevance_matches_paper_table_2(features, first_group, third_group):
    stream = OSLGC().start(LABELS.T)
    stream.add("f", [str(values) for values in FEATURES[features].T])
    (decision,) = stream.finish()
    # The paper does not number its groups. Its first is {l1, l2}, and its third is {l3}.
    assert decision.group_relevance[:2] == pytest.approx((first_group, third_group), abs=1e-3)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"window": 2},
        {"window": 6},
        {"retain_weak": False},
        {"grouping": "maximum-tree"},
        {"grouping": "none"},
    ],
)
def test_decisions_match_the_oracle(seed, settings):
    X, Y = make_dataset(seed)
    decisions = OSLGC(**settings).fit(X, Y).decisions_
    actual = [(decision.type, int(decision.feature[1:]), decision.reason) for decision in decisions]
    assert actual == oracle.run_oslgc(X, Y, **settings)


def test_group_weights_are_normalized_entropies():
    _, Y = make_dataset(0)
    groups = [oracle.encode_jointly(*Y.T[group]) for group in oracle.find_label_groups(Y)]
    entropies = np.array([oracle.compute_mutual_information(group, group) for group in groups])
    weights = [group.weight for group in OSLGC().start(Y).method.label_groups]
    assert weights == pytest.approx(entropies / entropies.sum())


def test_constant_labels_do_not_affect_decisions():
    X, Y = make_dataset(0)
    padded = np.insert(Y, [0, 3, 3, 7, 7, 7], 0, axis=1)
    assert list(OSLGC().fit(X, padded).decisions_) == list(OSLGC().fit(X, Y).decisions_)


@pytest.mark.parametrize(
    ("reference_key", "retain_weak"), [("oslgc", True), ("oslgc retain_weak=False", False)]
)
def test_selections_overlap_the_reference_selections(public_data, reference_key, retain_weak):
    references = json.loads((public_data.parent / "expected.json").read_text())[reference_key]
    overlaps = []
    for name, public_set in MULTI_LABEL.items():
        dataset = public_set.load(public_data)
        stream = OSLGC(retain_weak=retain_weak).start(dataset.target)
        stream.add_columns(dataset.features)
        stream.finish()
        selected, expected = set(stream.get_selected_positions()), set(references[name])
        overlaps.append(len(selected & expected) / len(selected | expected))
    assert np.mean(overlaps) >= 0.95


def test_decisions_match_the_oracle_when_interaction_terms_are_deferred():
    """A large selected set lets the upper bound on F(f) skip evaluations."""
    X, Y = make_dataset(0, row_count=60, column_count=250)
    decisions = OSLGC().fit(X, Y[:, :2]).decisions_
    actual = [(decision.type, int(decision.feature[1:]), decision.reason) for decision in decisions]
    assert actual == oracle.run_oslgc(X, Y[:, :2])


def make_rows(structure, row_count=600, column_count=200):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    if structure == "autocorrelated":
        X = lfilter([1], [1, -0.95], X, axis=0)
    elif structure == "duplicated":
        X = X[rng.integers(row_count // 3, size=row_count)]
    y = (X[:, :3].sum(axis=1) > 0).astype(int)
    order = np.argsort(y, kind="stable") if structure == "sorted" else slice(None)
    return X[order], y[order]


@pytest.mark.parametrize(
    ("structure", "is_dependent"),
    [("independent", False), ("sorted", False), ("autocorrelated", True), ("duplicated", True)],
)
@pytest.mark.parametrize("block_size", [7, 200])
def test_summary_reports_dependent_rows(structure, is_dependent, block_size):
    X, y = make_rows(structure)
    stream = OSLGC().start(y)
    for start in range(0, X.shape[1], block_size):
        stream.add_columns(X[:, start : start + block_size])
        notes = stream.summary().notes
        assert pickle.loads(pickle.dumps(stream)).summary().notes == notes
    assert any("rows look dependent" in note for note in notes) == is_dependent
