"""Converting and validating `groups`, `sample_weight` and `baseline`."""

from datetime import date
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from featurestream import InputError
from featurestream.columns import add_row_metadata, as_table, as_target

CLASSES = as_target([0, 1, 2, 0, 1, 2])
NUMBERS = as_target([0.5, 1.5, 2.5, 3.5, 4.5, 5.5])
PROBABILITIES = np.random.default_rng(0).dirichlet([1, 1, 1], size=6)
LARGE_ID = 2**60


def make_groups(first, second, missing=None):
    return [first, second, missing, first, missing, second]


GROUPS = {
    "strings": make_groups("b", "a"),
    "strings and NaN": make_groups("b", "a", np.nan),
    "mixed types": make_groups(1, "1"),
    "tuples": make_groups(("a", 2), ("a", 1)),
    "UUIDs": make_groups(UUID(int=2), UUID(int=1)),
    "dates": make_groups(date(2024, 1, 2), date(2024, 1, 1)),
    "floats": np.array(make_groups(0.5, -np.inf, np.nan)),
    "large integers": np.array([0, 1, 2, 0, 3, 1]) + LARGE_ID,
    "datetimes": np.array(make_groups("2024-01-02", "2024-01-01", "NaT"), "datetime64[ns]"),
    "masked": np.ma.masked_equal(make_groups(7, 3, -1), -1),
    "pandas integers": pd.Series(make_groups(LARGE_ID + 1, LARGE_ID), dtype="Int64"),
    "pandas categories": pd.Series(make_groups("b", "a"), dtype="category"),
    "pandas datetimes": pd.to_datetime(make_groups("2024-01-02", "2024-01-01")),
    "polars": pl.Series(make_groups(LARGE_ID + 1, LARGE_ID)),
    "arrow": pa.array(make_groups("b", "a")),
    "table": as_table({"id": make_groups(LARGE_ID + 1, LARGE_ID)}),
}


@pytest.mark.parametrize("groups", GROUPS.values(), ids=GROUPS)
def test_groups_are_numbered_by_first_occurrence_and_missing_ones_are_distinct(groups):
    assert add_row_metadata(CLASSES, groups=groups).groups.tolist() == [0, 1, 2, 0, 3, 1]


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pl.Series, pa.array])
def test_rows_of_weight_zero_are_excluded(convert):
    target = add_row_metadata(CLASSES, sample_weight=convert([1, 0, 2, 3, 0, 4]))
    rows = target.find_labeled_rows()
    assert rows.tolist() == [0, 2, 3, 5]
    assert target.select_rows(rows).sample_weight.tolist() == [1, 2, 3, 4]


def test_values_in_excluded_rows_may_be_missing():
    target = add_row_metadata(
        as_target([0, 1, None, 0, 1]),
        sample_weight=[1, 1, None, 0, 1],
        baseline=[0.1, 0.9, None, None, 0.8],
    )
    assert target.find_labeled_rows().tolist() == [0, 1, 4]


@pytest.mark.parametrize(
    ("target", "baseline", "expected_categorical"),
    [
        (NUMBERS, [0, 1, 2, 0, 1, 2], [False]),
        (CLASSES, PROBABILITIES[:, 0], [False]),
        (CLASSES, PROBABILITIES, [False] * 3),
        (CLASSES, PROBABILITIES.tolist(), [False] * 3),
        (CLASSES, pd.DataFrame(PROBABILITIES), [False] * 3),
        (CLASSES, [10, 20, 30, 40, 50, 60], [False]),
        (CLASSES, np.array([0, 1, 2, 2, 1, 0]), [True]),
        (CLASSES, ["a", "b", "c", "c", "b", "a"], [True]),
        (CLASSES, pl.Series(["a", "b", "c", "c", "b", "a"]), [True]),
    ],
)
def test_only_predicted_classes_are_categorical(target, baseline, expected_categorical):
    block = add_row_metadata(target, baseline=baseline).baseline
    assert block.categorical.tolist() == expected_categorical
    if not any(expected_categorical):
        np.testing.assert_array_equal(block.values.T, np.reshape(baseline, (6, -1)))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("groups", [1, 2], "has 2 rows, but the target has 6"),
        ("groups", [], "has 0 rows"),
        ("groups", np.ones((6, 2)), r"has shape \(6, 2\)"),
        ("groups", [[1]] * 6, "must be one column"),
        ("groups", "client", "must be one column"),
        ("groups", pd.DataFrame({"id": range(6)}), "must be one column"),
        ("groups", as_table(np.ones((6, 2))), "has 2 columns, expected 1"),
        ("sample_weight", [1] * 7, "has 7 rows, but the target has 6"),
        ("sample_weight", np.ones((6, 2)), r"has shape \(6, 2\)"),
        ("sample_weight", [1, 1, -2, 1, 1, 1], "must be finite and non-negative.* index 2 is -2"),
        ("sample_weight", [1, None, 1, 1, 1, 1], "must be finite.* index 1 is missing"),
        ("sample_weight", [np.inf, 1, 1, 1, 1, 1], "must be finite.* index 0 is inf"),
        ("sample_weight", [0] * 6, "is zero in every row"),
        ("sample_weight", ["heavy"] * 6, "must contain numbers"),
        ("sample_weight", as_table({"weight": ["heavy"] * 6}), "must contain numbers"),
        ("baseline", [0.5] * 5, "has 5 rows, but the target has 6"),
        ("baseline", np.ones((6, 0)), "has 0 columns"),
        ("baseline", np.ones((6, 2001)), "has 2,001 columns"),
        ("baseline", np.ones((6, 2, 2)), "must be a column or a table"),
        ("baseline", [0, 1, 2, np.nan, 4, 5], "must be finite.* index 3 is missing"),
        ("baseline", [[0, 1]] * 5 + [[0, -np.inf]], "must be finite.* index 5 is -inf"),
        ("baseline", ["a", "b"] * 3, "contains categories, but the target is a number"),
    ],
)
def test_invalid_values_raise_with_the_parameter_name(name, values, message):
    with pytest.raises(InputError, match=f"^{name} {message}"):
        add_row_metadata(NUMBERS, **{name: values})


def test_baseline_category_count_is_limited():
    with pytest.raises(InputError, match="baseline has 1,002 categories"):
        add_row_metadata(as_target([0, 1] * 501), baseline=[*map(str, range(1002))])
