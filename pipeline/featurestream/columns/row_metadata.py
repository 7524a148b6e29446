"""The conversion and validation of a target's ``groups``, ``sample_weight`` and ``baseline``."""

from copy import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featurestream import limits
from featurestream.columns.block import Block, Floats
from featurestream.columns.table import Table, as_table
from featurestream.columns.target import Target
from featurestream.errors import InputError


def add_row_metadata(
    target: Target, groups: Any = None, sample_weight: Any = None, baseline: Any = None
) -> Target:
    """Return ``target`` with each argument that is not None: an array-like, table or block.

    Values in excluded rows are not validated, because no method reads them.
    """
    if groups is not None:
        target = replace(target, groups=_convert_groups(groups, target))
    if sample_weight is not None:
        target = replace(target, sample_weight=_convert_weights(sample_weight, target))
    if baseline is not None:
        target = replace(target, baseline=_convert_baseline(baseline, target))
    return target


def _convert_groups(groups: Any, target: Target) -> Floats:
    """Number the groups by first occurrence, so that the codes do not depend on the ID's type."""
    if isinstance(groups, Block | Table):
        _check_single_column("groups", groups)
        groups = groups.values[0] if isinstance(groups, Block) else groups.to_arrow().column(0)
    if type(groups) is not np.ndarray or groups.dtype.kind not in "biuf":
        groups = _encode_objects(groups)
    _check_shape("groups", groups.shape, target)
    _, first_rows, codes = np.unique(
        groups, return_index=True, return_inverse=True, equal_nan=False
    )
    return np.unique(first_rows[codes], return_inverse=True)[1].astype(np.float64)


def _encode_objects(groups: Any) -> Floats:
    """Return a code for each hashable value, and NaN for each missing one."""
    error = InputError("groups must be one column, with a hashable value for each row")
    if isinstance(groups, str) or hasattr(groups, "columns"):
        raise error
    if hasattr(groups, "to_pylist"):
        groups = groups.to_pylist()
    elif hasattr(groups, "tolist"):
        groups = groups.tolist()
    codes: dict[Any, int] = {}
    try:
        return np.array(
            [np.nan if _is_missing(key) else codes.setdefault(key, len(codes)) for key in groups]
        )
    except TypeError:
        raise error from None


def _is_missing(value: Any) -> bool:
    try:
        return value is None or bool(value != value)
    except TypeError:  # pandas.NA has no boolean value.
        return True


def _convert_weights(sample_weight: Any, target: Target) -> Floats:
    if isinstance(sample_weight, Table):
        sample_weight = sample_weight.to_block()
    if isinstance(sample_weight, Block):
        _check_single_column("sample_weight", sample_weight)
        if sample_weight.categorical[0]:
            raise InputError("sample_weight must contain numbers, not categories")
        sample_weight = sample_weight.values[0]
    try:
        weights = np.asarray(sample_weight).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must contain numbers: {error}") from None
    _check_shape("sample_weight", weights.shape, target)
    rows = target.find_labeled_rows()
    is_valid = np.isfinite(weights) & (weights >= 0)
    _check_rows("sample_weight must be finite and non-negative", weights, is_valid, rows)
    if len(rows) and not weights[rows].any():
        raise InputError("sample_weight is zero in every row that has a target")
    return weights


def _convert_baseline(baseline: Any, target: Target) -> Block:
    block = baseline if isinstance(baseline, Block) else _convert_to_block(baseline)
    if not 1 <= len(block) <= limits.LABELS.maximum:
        raise InputError(
            f"baseline has {len(block):,} columns, expected 1 to {limits.LABELS.maximum:,}"
        )
    _check_shape("baseline", (block.row_count,), target)
    if target.kind == "number" and block.categorical.any():
        raise InputError("baseline contains categories, but the target is a number")
    rows = target.find_labeled_rows()
    for column in block.values:
        _check_rows("baseline must be finite", column, np.isfinite(column), rows)
    categorical = block.categorical | _are_predicted_classes(block, target, rows)
    for column in block.values[categorical]:
        if (count := len(np.unique(column[rows]))) > limits.CATEGORIES.maximum:
            raise InputError(
                f"baseline has {count:,} categories, "
                f"which exceed the maximum of {limits.CATEGORIES.maximum:,}"
            )
    return Block([f"baseline{index}" for index in range(len(block))], block.values, categorical)


def _convert_to_block(baseline: Any) -> Block:
    try:
        if not hasattr(baseline, "shape") and hasattr(baseline, "__array__"):
            baseline = np.asanyarray(baseline)
        is_table = isinstance(baseline, Table | dict) or len(np.shape(baseline)) != 1
        return as_table(baseline if is_table else {"baseline": baseline}).to_block()
    except ValueError as error:
        raise InputError(f"baseline must be a column or a table: {error}") from None


def _are_predicted_classes(block: Block, target: Target, rows: NDArray[np.intp]) -> bool:
    """Return whether ``block`` is one column of integers, no more distinct than the classes."""
    if target.kind != "classes" or len(block) > 1:
        return False
    predictions = np.unique(block.values[0, rows])
    class_count = len(np.unique(target.columns.values[0, rows]))
    return len(predictions) <= class_count and not (predictions % 1).any()


def _check_single_column(name: str, columns: Block | Table) -> None:
    if len(columns.names) != 1:
        raise InputError(f"{name} has {len(columns.names):,} columns, expected 1")


def _check_shape(name: str, shape: tuple[int, ...], target: Target) -> None:
    if len(shape) != 1:
        raise InputError(f"{name} has shape {shape}, expected ({target.row_count},)")
    if shape[0] != target.row_count:
        raise InputError(f"{name} has {shape[0]:,} rows, but the target has {target.row_count:,}")


def _check_rows(
    requirement: str, values: Floats, is_valid: NDArray[np.bool_], rows: NDArray[np.intp]
) -> None:
    if len(invalid_rows := rows[~is_valid[rows]]):
        row = invalid_rows[0]
        value = "missing" if np.isnan(values[row]) else f"{values[row]:g}"
        raise InputError(f"{requirement}, but the value at row index {row} is {value}")
