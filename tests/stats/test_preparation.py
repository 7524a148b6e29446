import numpy as np
import pandas as pd
import pytest

from featurestream.decisions import Reason
from featurestream.stats.preparation import (
    Codebook,
    bin_by_quantiles,
    encode_categories,
    find_order_statistic,
    standardize_column,
)
from tests.oracles.oslgc import split_at_median


def make_read_only(values):
    """Match the flags of a block's values, for which the kernels are already compiled."""
    values.flags.writeable = False
    return values


def compute_bins(values, bin_count=2):
    out = np.empty(len(values))
    bin_by_quantiles(np.array(values, float), bin_count, out, np.empty(len(values)))
    return out


@pytest.mark.parametrize("category_count", [2, 3, 7, 8, 9, 40])
@pytest.mark.parametrize("concentration", [0.5, 100])
def test_categories_are_encoded_in_order_of_first_appearance(category_count, concentration):
    rng = np.random.default_rng(category_count)
    probabilities = rng.dirichlet(np.full(category_count, concentration))
    values = rng.choice(np.arange(category_count) - 1.0, 500, p=probabilities)
    values[rng.random(500) < 0.1] = np.nan
    values[::2] = np.where(values[::2] == 0, -0.0, values[::2])
    codes, categories = pd.factorize(values + 0.0)
    out = np.empty(500)
    profile = encode_categories(make_read_only(values), out, Codebook.allocate(500))
    np.testing.assert_array_equal(out, np.where(codes < 0, np.nan, codes))
    assert (profile.level_count, profile.observed_count) == (len(categories), (codes >= 0).sum())


@pytest.mark.parametrize("missing_rows", [[0], [0, 1, 2], [5, 99]])
def test_standardization_uses_only_observed_rows(missing_rows):
    values = np.random.default_rng(0).normal(1e6, 1, 100)
    values[missing_rows] = np.nan
    centered, out = values - np.nanmean(values), np.empty(100)
    profile = standardize_column(make_read_only(values), out)
    assert profile == (Reason.NONE, 0, 100 - len(missing_rows))
    np.testing.assert_allclose(out, centered / np.sqrt(np.nansum(centered**2)), atol=1e-9)


@pytest.mark.parametrize("row_count", [9, 10, 333])
@pytest.mark.parametrize("distinct_count", [2, 5, 10**6])
def test_two_bins_split_at_the_median(row_count, distinct_count):
    values = np.random.default_rng(row_count).integers(distinct_count, size=row_count)
    np.testing.assert_array_equal(compute_bins(values), split_at_median(values))


def test_binning_preserves_a_binary_column_whose_median_is_its_maximum():
    assert compute_bins([1, 1, 0, 1, 1]).tolist() == [1, 1, 0, 1, 1]


def test_four_bins_split_at_the_quartiles():
    assert compute_bins([7, 0, 3, 4, 1, 6, 2, 5], bin_count=4).tolist() == [3, 0, 1, 2, 0, 3, 1, 2]


def test_binning_preserves_missing_values_and_excludes_them_from_the_median():
    np.testing.assert_array_equal(compute_bins([1, np.nan, 2, 3, 4]), [0, np.nan, 0, 1, 1])


def test_order_statistics_match_sorting():
    values = np.random.default_rng(0).integers(-20, 20, 100).astype(float)
    actual = [find_order_statistic(values, rank, np.empty(100)) for rank in range(100)]
    assert actual == sorted(values)
