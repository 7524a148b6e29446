"""Sieve streams that format version 1 saved after several rounds open, continue and finish."""

import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from featurestream.methods.sieve.migration import read_column
from featurestream.storage import STORAGE_VERSION, SavedStream, decode_arrays
from featurestream.stream import Stream
from tests.compatibility.continuation import assert_valid_continuation
from tests.compatibility.sieve_examples import (
    OPEN_EXAMPLE_NAMES,
    SAVED_COLUMN_COUNT,
    create_sieve_example,
)
from tests.compatibility.write_examples import get_examples_directory

DIRECTORY = get_examples_directory(1) / "sieve"


def read_results(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text())


def read_columns(name):
    saved = SavedStream.read_file(DIRECTORY / f"{name}.stream")
    return {column.name: read_column(decode_arrays(column.arrays)) for column in saved.columns}


def compare_rows(levels):
    """Return which pairs of rows have the same level."""
    return levels[:, np.newaxis] == levels


def remove_test_statistics(summary):
    for evidence in summary["evidence"]:
        evidence |= {"score": None, "log10_p": None}
    return summary


@pytest.mark.parametrize("name", [*OPEN_EXAMPLE_NAMES, "finished"])
def test_the_summary_is_unchanged_except_for_the_test_statistics(name, tmp_path):
    expected = remove_test_statistics(read_results(name)["summary"])
    stream = Stream.load(DIRECTORY / f"{name}.stream")
    stream.save(path := tmp_path / "migrated.stream")
    assert SavedStream.read_file(path).version == STORAGE_VERSION
    for loaded in stream, Stream.load(path):
        assert loaded.is_finished == (name == "finished")
        assert remove_test_statistics(json.loads(msgspec.json.encode(loaded.summary()))) == expected


@pytest.mark.parametrize("name", OPEN_EXAMPLE_NAMES)
def test_a_stream_decides_each_column_once_and_selects_the_true_ones(name):
    example, stream = create_sieve_example(name), Stream.load(DIRECTORY / f"{name}.stream")
    decisions = [
        SimpleNamespace(seq=seq, type=decision_type, feature=feature)
        for seq, decision_type, feature in read_results(name)["decisions"]
    ]
    assert name == "classes" or "evicted" in {decision.type for decision in decisions}
    decisions += [*stream.add_columns(example.get_columns(SAVED_COLUMN_COUNT)), *stream.finish()]
    names = [*(example.kept or ()), *example.columns]
    true_names = {name for name in names if name.startswith("true")}
    summary = stream.summary()
    assert_valid_continuation([*stream.kept_decisions, *decisions], summary, names, true_names)
    assert not [name for name in summary.selected if name.startswith("noise")]


@pytest.mark.parametrize("keeps_stored_columns", [False, True])
@pytest.mark.parametrize("name", OPEN_EXAMPLE_NAMES)
def test_saving_and_loading_do_not_change_the_decisions(name, keeps_stored_columns, tmp_path):
    """A worker saves its state in the current version, but never rewrites a stored column."""
    example, path = create_sieve_example(name), tmp_path / "migrated.stream"
    original = SavedStream.read_file(DIRECTORY / f"{name}.stream")
    stream = Stream.from_saved_stream(original)
    stream.add_columns(example.get_columns(SAVED_COLUMN_COUNT, SAVED_COLUMN_COUNT + 15))
    stream.save(path)
    saved = SavedStream.read_file(path)
    if keeps_stored_columns:
        stored = {column.name: column for column in original.columns}
        saved.columns = [stored.get(column.name, column) for column in saved.columns]
    remaining = example.get_columns(SAVED_COLUMN_COUNT + 15)
    expected, actual = (
        msgspec.json.encode([*run.add_columns(remaining), *run.finish(), run.summary()])
        for run in (stream, Stream.from_saved_stream(saved))
    )
    assert actual == expected


def test_columns_are_read_exactly_without_kept_columns():
    originals = create_sieve_example("number").columns
    for name, (values, level_count) in read_columns("number").items():
        original = originals[name]
        if original.dtype == object:
            assert level_count == len(set(original)), name
            assert np.array_equal(compare_rows(values), compare_rows(original)), name
        else:
            is_observed = ~np.isnan(original)
            assert level_count == 0, name
            assert np.array_equal(~np.isnan(values), is_observed), name
            correlation = np.corrcoef(values[is_observed], original[is_observed])[0, 1]
            assert correlation == pytest.approx(1), name


def test_contrasts_give_their_levels_despite_kept_columns():
    original = create_sieve_example("kept").columns["true-few-levels"]
    codes = read_columns("kept")["true-few-levels"].values
    assert compare_rows(original)[compare_rows(codes)].all()
