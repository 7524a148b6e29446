import numpy as np
import pytest
from scipy.stats import norm
from sklearn.feature_selection import f_classif, f_regression

from benchmarks.public_sets import SINGLE_LABEL
from featurestream.columns import as_table, as_target
from featurestream.errors import InputError
from featurestream.evaluation.baselines import rank_by_p_value, select_hiton_mb

ROW_COUNT = 80


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.mark.parametrize(("kind", "f_test"), [("classes", f_classif), ("number", f_regression)])
def test_filter_ranking_matches_f_test_on_numeric_columns(rng, kind, f_test):
    X = rng.normal(size=(ROW_COUNT, 30))
    y = rng.integers(0, 4, ROW_COUNT)
    expected = np.argsort(-f_test(X, y)[0]).tolist()
    assert rank_by_p_value(as_table(X), as_target(y, kind), np.arange(ROW_COUNT)) == expected


def test_filter_multiplies_p_values_of_non_constant_labels(rng):
    Y = rng.integers(2, size=(ROW_COUNT, 3)) * [1, 1, 0]
    signal = Y[:, :2] @ [[0, 3, 3, 1], [0, 0, 3, 0]]
    X = np.c_[np.ones(ROW_COUNT), rng.normal(size=(ROW_COUNT, 4)) + signal]
    correlations = np.corrcoef(Y[:, :2].T, X[:, 1:].T)[:2, 2:]
    products = norm.sf(np.abs(np.arctanh(correlations)) * np.sqrt(ROW_COUNT - 3)).prod(axis=0)
    expected = (1 + products.argsort()).tolist()
    assert rank_by_p_value(as_table(X), as_target(Y), np.arange(ROW_COUNT)) == expected


def test_hiton_mb_selects_parent_child_and_spouse_but_not_grandchild():
    parent, spouse, unrelated, *noise = np.random.default_rng(0).normal(size=(6, 2000))
    y = parent + noise[0]
    child = y + spouse + noise[1]
    X = np.c_[child + noise[2], spouse, unrelated, child, parent]
    assert sorted(select_hiton_mb(as_table(X).to_block(), as_target(y), {"alpha": 0.01})) == [
        1,
        3,
        4,
    ]


def test_hiton_mb_recovers_markov_blanket_of_lucas0(public_data):
    dataset = SINGLE_LABEL["lucas0"].load(public_data)
    indices = select_hiton_mb(dataset.features.to_block(), dataset.target, {})
    expected = {"Smoking", "Genetics", "Fatigue", "Allergy", "Coughing"}
    assert {dataset.features.names[index] for index in indices} == expected


def test_invalid_setting_error_names_hiton_mb():
    X = np.random.default_rng(0).normal(size=(50, 3))
    with pytest.raises(InputError, match="invalid setting alpha=2 for hiton-mb"):
        select_hiton_mb(as_table(X).to_block(), as_target(X[:, 0]), {"alpha": 2})


def test_hiton_mb_rejects_constant_target():
    X = np.random.default_rng(0).normal(size=(50, 3))
    with pytest.raises(InputError, match="the target is constant"):
        select_hiton_mb(as_table(X).to_block(), as_target(np.ones(50)), {})
