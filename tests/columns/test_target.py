import numpy as np
import pandas as pd
import polars as pl
import pytest

from featurestream.columns import as_target
from featurestream.errors import InputError


@pytest.mark.parametrize(
    ("values", "kind", "description"),
    [
        (["a", "b", None, "c"], None, "3 classes"),
        ([0.5, 1.5, 0.5], None, "2 classes"),
        (np.arange(30) % 3, None, "3 classes"),
        (np.arange(30) % 3, "number", "a number"),
        (np.arange(30), None, "a number"),
        (np.eye(4), None, "4 labels"),
    ],
)
def test_kind_is_inferred_unless_specified(values, kind, description):
    assert as_target(values, kind).describe_kind() == description


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        (None, None, "y is None"),
        ([1.0, np.inf], None, "infinite"),
        (["a", "b"], "number", "categories, not numbers"),
        (np.arange(12).reshape(6, 2) / 7, None, "'y0' is continuous"),
        ([0, 1], "ranks", "not 'ranks'"),
    ],
)
def test_invalid_target_is_rejected(values, kind, message):
    with pytest.raises(InputError, match=message):
        as_target(values, kind)


def test_masked_rows_are_unlabeled():
    target = as_target(np.ma.array([0, 1, 7, 1], mask=[0, 0, 1, 0]))
    assert target.find_labeled_rows().tolist() == [0, 1, 3]


LABEL_LISTS = [["b", "a"], ["a"], None, ["c", "b"]]


@pytest.mark.parametrize(
    "data",
    [
        ["b|a", "a", None, "c | b"],
        ["b; a", "a", None, "c;b"],
        pd.Series(["b,a", "a", None, "c,b"], dtype="category"),
        LABEL_LISTS,
        [row and set(row) for row in LABEL_LISTS],
        pd.Series([row and set(row) for row in LABEL_LISTS]),
        pl.Series(LABEL_LISTS),
    ],
)
def test_label_lists_expand_to_indicator_columns(data):
    target = as_target(data)
    assert (target.kind, target.columns.names) == ("labels", ["a", "b", "c"])
    expected = [[1, 1, np.nan, 0], [1, 0, np.nan, 1], [0, 0, np.nan, 1]]
    np.testing.assert_array_equal(target.columns.values, expected)


@pytest.mark.parametrize(
    "classes",
    [
        ["Salem, OR", "Portland, OR", "Boston"],
        ["Yes", "Yes, often", "No"],
        ["low|hot", "low|cold", "high|hot"],
    ],
)
def test_class_names_containing_a_delimiter_are_not_split(classes):
    assert as_target(classes).describe_kind() == "3 classes"
