"""The tests as ConInd runs them, for each mix of column kinds, conditioned on kept columns."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.multivariate.manova import MANOVA
from statsmodels.regression.linear_model import OLS

from featurestream import ConInd
from featurestream.columns import Block
from tests.oracles import independence

ROW_COUNT = 500
COLUMN_KINDS = ["number", "skewed", "date", "boolean", "4 categories", "40 categories"]
TARGET_KINDS = ["boolean", "4 categories", "number"]
GIVEN_KINDS = [
    [],
    ["boolean"],
    ["number"],
    ["4 categories", "number"],
    ["number", "40 categories"],
]


def draw_values(rng, kind, shape):
    if kind == "boolean":
        return (rng.random(shape) < 0.35) * 1.0
    if kind.endswith("categories"):
        weights = np.linspace(1, 3, int(kind.split()[0]))
        return rng.choice(len(weights), shape, p=weights / weights.sum()) * 1.0
    if kind == "date":
        return 1.7e9 + 86_400 * rng.integers(365, size=shape)
    return rng.exponential(size=shape) if kind == "skewed" else rng.normal(size=shape)


def is_categorical(kind):
    return kind == "boolean" or kind.endswith("categories")


def to_series(kind, values):
    return pd.Series(values).astype("category") if is_categorical(kind) else pd.Series(values)


def run_marginal_tests(kind, columns, target_kind, y, kept=None, test="auto"):
    """Return one decision for each column: α is so small that step 1 discards them all."""
    stream = ConInd(alpha=1e-300, test=test).start(to_series(target_kind, y), keep=kept)
    names = [f"c{index}" for index in range(len(columns))]
    return stream.add_blocks([Block(names, columns, np.full(len(names), is_categorical(kind)))])


def encode_column(kind, values):
    if is_categorical(kind):
        return pd.get_dummies(values, drop_first=True, dtype=float).to_numpy()
    return stats.zscore(values)[:, np.newaxis]


def compute_wilks_p(x, y, conditioning_set):
    """Use the MANOVA of statsmodels, or the equivalent F test for a single response."""
    design = np.column_stack([np.ones(len(x)), *conditioning_set, x])
    if y.shape[1] == 1:
        return OLS(y, design).fit().compare_f_test(OLS(y, design[:, : -x.shape[1]]).fit())[1]
    hypothesis = [("x", np.eye(design.shape[1])[-x.shape[1] :])]
    table = MANOVA(y, design).mv_test(hypothesis).results["x"]["stat"]
    return table.loc["Wilks' lambda", "Pr > F"]


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("given_kinds", GIVEN_KINDS)
@pytest.mark.parametrize("target_kind", TARGET_KINDS)
@pytest.mark.parametrize("x_kind", ["number", "boolean", "4 categories", "40 categories"])
def test_p_values_match_oracles(x_kind, target_kind, given_kinds, missing_fraction):
    rng = np.random.default_rng(1)
    kinds = [x_kind, target_kind, *given_kinds]
    values = np.array([draw_values(rng, kind, 1200) for kind in kinds])
    # Sorting the first 150 values of each column makes the columns dependent.
    values[:, :150].sort(axis=1)
    values[rng.random(values.shape) < missing_fraction] = np.nan
    x, y, *given = values
    kept = {f"k{index}": to_series(kind, given[index]) for index, kind in enumerate(given_kinds)}
    (decision,) = run_marginal_tests(x_kind, x[np.newaxis], target_kind, y, kept or None)

    x, y, *given = complete_cases = values[:, ~np.isnan(values).any(axis=0)]
    are_all_categorical = all(map(is_categorical, kinds))
    are_features_numeric = not any(map(is_categorical, [x_kind, *given_kinds]))
    if are_all_categorical and len(x) >= 25 * independence.compute_g_squared(x, y, given)[1]:
        test, p = "g2", independence.compute_g_squared_p(x, y, given)
    elif are_features_numeric and target_kind != "4 categories":
        test, p = "fisher-z", independence.compute_fisher_z_p(x, y, given)
    else:
        x, y, *given = map(encode_column, kinds, complete_cases, strict=True)
        test, p = "wilks", compute_wilks_p(x, y, given)
    assert (decision.test, decision.log10_p) == (test, pytest.approx(np.log10(p), abs=1e-5))


@pytest.mark.parametrize("missing_towns", [[], [0], [0, 1, 2], [17, 39]])
def test_given_levels_can_be_nested_or_absent_from_complete_cases(missing_towns):
    rng = np.random.default_rng(3)
    town = np.arange(ROW_COUNT) % 40
    x = rng.normal(size=ROW_COUNT) + town % 3
    y = rng.normal(size=ROW_COUNT) + town % 3 + 0.2 * x
    is_observed = ~np.isin(town, missing_towns)
    kept = {"region": pd.Categorical(town // 10), "town": pd.Categorical(town)}
    column = np.where(is_observed, x, np.nan)[np.newaxis]
    (decision,) = run_marginal_tests("number", column, "number", y, pd.DataFrame(kept))
    indicators = encode_column("40 categories", town[is_observed])
    p = compute_wilks_p(x[is_observed, None], y[is_observed, None], [indicators])
    assert (decision.test, decision.log10_p) == ("wilks", pytest.approx(np.log10(p), abs=1e-5))


@pytest.mark.parametrize("kind", ["4 categories", "40 categories"])
def test_g_squared_sums_sparse_and_dense_strata(kind):
    rng = np.random.default_rng(4)
    x = draw_values(rng, kind, ROW_COUNT)
    y = draw_values(rng, "4 categories", ROW_COUNT)
    stratum = np.where(rng.random(ROW_COUNT) < 0.5, 0, rng.geometric(0.08, ROW_COUNT))
    kept = {"stratum": to_series("many categories", stratum)}
    (decision,) = run_marginal_tests(kind, x[np.newaxis], "4 categories", y, kept, test="g2")
    statistic, df = independence.compute_g_squared(x, y, [stratum])
    assert (decision.test, decision.score) == ("g2", pytest.approx(statistic))
    assert decision.p_value == pytest.approx(stats.chi2.sf(statistic, df), rel=1e-4)


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
@pytest.mark.parametrize("target_kind", TARGET_KINDS)
@pytest.mark.parametrize("kind", COLUMN_KINDS)
def test_type_one_error_rate_is_five_percent(kind, target_kind, missing_fraction, record_property):
    rng = np.random.default_rng(2)
    rejection_count = 0
    for _ in range(10):
        columns = draw_values(rng, kind, (500, ROW_COUNT)).astype(float)
        columns[rng.random(columns.shape) < missing_fraction] = np.nan
        y = draw_values(rng, target_kind, ROW_COUNT)
        decisions = run_marginal_tests(kind, columns, target_kind, y)
        rejection_count += sum(decision.p_value <= 0.05 for decision in decisions)
    record_property("rate", rejection_count / 5000)
    assert 0.035 <= rejection_count / 5000 <= 0.065
