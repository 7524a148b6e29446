"""The contract of ``Method``, checked for each entry of ``METHODS`` and each of its targets."""

import copy
import pickle
import re
from collections import Counter

import msgspec
import numpy as np
import pytest

from featurestream import Stream
from featurestream.columns import Block, as_table, as_target
from featurestream.job_config import resolve_job_config
from featurestream.settings import METHODS

ROW_COUNT = 240
COLUMN_COUNT = 60


def make_target(kind, factors):
    score = factors.sum(axis=1)
    values = {"number": score, "classes": score > 0, "labels": factors[:, :3] + factors[:, 1:] > 0}
    return as_target(values[kind], kind)


class MethodCase:
    """A method, a target, and columns that are numeric, categorical, incomplete or noise."""

    def __init__(self, method, kind):
        rng = np.random.default_rng(0)
        factors = rng.normal(size=(ROW_COUNT, 4))
        loadings = rng.normal(size=(4, COLUMN_COUNT)) * (rng.random((4, COLUMN_COUNT)) < 0.3)
        self.X = factors @ loadings + rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) / 2
        values = self.X.T.copy()
        categorical = np.arange(COLUMN_COUNT) % 7 == 6
        values[categorical] = np.digitize(values[categorical], [-0.5, 0.5])
        values[10::11, :20] = np.nan
        self.block = Block([f"c{index}" for index in range(COLUMN_COUNT)], values, categorical)
        self.method = method
        self.target = make_target(kind, factors)

    def create_stream(self):
        return Stream(resolve_job_config(self.target, self.method))

    def split_block(self, size):
        return [self.block[start : start + size] for start in range(0, COLUMN_COUNT, size)]

    def run_blocks(self, blocks, stream=None):
        """Add the blocks and finish the stream. Return the decisions and the summary."""
        stream = stream or self.create_stream()
        return [*stream.add_blocks(blocks), *stream.finish()], stream.summary()


@pytest.fixture(
    params=[(name, kind) for name, spec in METHODS.items() for kind in spec.target_kinds],
    ids="-".join,
)
def case(request):
    return MethodCase(*request.param)


@pytest.mark.parametrize("block_size", [1, 2, 15, 59])
def test_results_are_invariant_to_block_size(case, block_size):
    assert case.run_blocks(case.split_block(block_size)) == case.run_blocks([case.block])


def test_stream_can_be_saved_and_loaded_after_any_column(case, tmp_path):
    path = tmp_path / "stream"
    stream = case.create_stream()
    decisions = []
    for block in case.split_block(1):
        stream.save(path)
        stream = Stream.load(path)
        decisions += stream.add_blocks([block])
    decisions += stream.finish()
    stream.save(path)
    assert (decisions, Stream.load(path).summary()) == case.run_blocks([case.block])


def test_pickled_and_copied_streams_continue_like_original(case):
    stream = case.create_stream()
    stream.add_blocks([case.block[:20]])
    unpickled = pickle.loads(pickle.dumps(stream))
    copied = copy.deepcopy(stream)
    remaining_blocks = [case.block[20:]]
    assert (
        case.run_blocks(remaining_blocks, unpickled)
        == case.run_blocks(remaining_blocks, copied)
        == case.run_blocks(remaining_blocks, stream)
    )


@pytest.mark.parametrize("block_size", [1, 7, 60])
def test_retained_names_match_retained_positions(case, block_size):
    stream = case.create_stream()
    for block in case.split_block(block_size):
        stream.add_blocks([block])
        positions = stream.method.get_retained_positions().tolist()
        assert stream.retained.names == {position: f"c{position}" for position in positions}
    stream.finish()
    assert sorted(stream.retained.names.values()) == sorted(stream.selected_)


def test_each_column_has_valid_decision_history(case):
    decisions, summary = case.run_blocks([case.block])
    histories = dict.fromkeys(case.block.names, "")
    for decision in decisions:
        histories[decision.feature] += decision.type[0]
    # Sieve retains an evicted column in its candidate buffer, and later selects or discards it.
    pattern = "(se)*[sd]" if case.method == "sieve" else "d|s|se"
    assert all(re.fullmatch(pattern, history) for history in histories.values())
    assert summary.selected
    assert set(summary.selected) == {name for name in histories if histories[name].endswith("s")}
    assert (summary.seen, summary.waiting) == (COLUMN_COUNT, [])
    assert [decision.seq for decision in decisions] == list(range(len(decisions)))
    assert Counter((decision.type, decision.reason) for decision in decisions) == {
        (decision_type, reason): count
        for decision_type, counts in summary.counts.items()
        for reason, count in counts.items()
    }


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (np.full(ROW_COUNT, 0.1), "constant"),
        (np.r_[np.nan, np.full(ROW_COUNT - 1, 1.7e9)], "constant"),
        (["same"] * ROW_COUNT, "constant"),
        (np.full(ROW_COUNT, np.nan), "too-few-values"),
        ([f"row {row}" for row in range(ROW_COUNT)], "identifier"),
    ],
)
def test_invalid_column_is_never_selected(case, values, reason):
    stream = case.create_stream()
    decisions = [*stream.add("invalid", values), *stream.finish()]
    assert [(decision.type, decision.reason) for decision in decisions] == [("discarded", reason)]


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_infinite_value_rejects_column_except_in_sieve(case, infinity):
    signal = case.target.columns.values[0] + np.random.default_rng(1).normal(size=ROW_COUNT) / 4
    stream = case.create_stream()
    (decision,) = [*stream.add("signal", np.r_[infinity, signal[1:]]), *stream.finish()]
    expected = ("selected", "core") if case.method == "sieve" else ("rejected", "infinite")
    assert (decision.type, decision.reason) == expected


def test_copy_of_target_is_selected_and_flagged_as_leakage(case):
    stream = case.create_stream()
    (decision,) = [*stream.add("copy", case.target.columns.values[0]), *stream.finish()]
    assert (decision.type, decision.looks_like_leakage) == ("selected", True)


def test_renaming_columns_changes_only_names(case):
    names = dict(zip(case.block.names, reversed(case.block.names), strict=True))
    renamed = Block(list(names.values()), case.block.values, case.block.categorical)
    assert case.run_blocks([renamed])[0] == [
        msgspec.structs.replace(
            decision, feature=names[decision.feature], given=tuple(map(names.get, decision.given))
        )
        for decision in case.run_blocks([case.block])[0]
    ]


def test_results_are_invariant_to_category_codes(case):
    block = case.block
    values = np.where(block.categorical[:, None], (block.values + 1) % 3 * 10, block.values)
    recoded = Block(block.names, values, block.categorical)
    assert case.run_blocks([recoded]) == case.run_blocks([block])


def test_results_are_invariant_to_memory_order(case):
    row_major = as_table(np.ascontiguousarray(case.X))
    column_major = as_table(np.asfortranarray(case.X))
    assert case.run_blocks(row_major.iter_blocks()) == case.run_blocks(column_major.iter_blocks())


@pytest.mark.parametrize("block_size", [1, 3])
def test_duplicate_of_retained_name_is_rejected(case, block_size):
    values = np.array([case.target.columns.values[0], *case.X.T[:2]])
    block = Block(["retained", "retained", "other"], values, np.zeros(3, bool))
    blocks = (block[start : start + block_size] for start in range(0, 3, block_size))
    decisions, summary = case.run_blocks(blocks)
    assert [
        (decision.feature, decision.reason) for decision in decisions if decision.type == "rejected"
    ] == [("retained", "duplicate-name")]
    assert (summary.selected[0], summary.seen) == ("retained", 3)


def test_state_grows_for_high_cardinality_column(case, tmp_path):
    wide = Block(["wide"], [np.arange(ROW_COUNT) % 50], [True])
    stream = case.create_stream()
    before = list(stream.add_blocks([case.block[:20], wide]))
    stream.save(tmp_path / "stream")
    after, summary = case.run_blocks([case.block[20:]], Stream.load(tmp_path / "stream"))
    assert (before + after, summary) == case.run_blocks([case.block[:20], wide, case.block[20:]])
    assert "wide" in {decision.feature for decision in before + after}
