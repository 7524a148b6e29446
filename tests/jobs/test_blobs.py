"""Messages, state and events that are larger than one Kafka record."""

import itertools

import numpy as np
import pytest

from featurestream.columns import as_target
from featurestream.job_config import resolve_job_config
from featurestream.jobs.state import JobStateRecord
from featurestream.protocol.events import Opened
from featurestream.protocol.messages import Column, Columns, Delete, Finish
from featurestream.protocol.records import MAX_BODY_BYTES, RecordHeaders
from featurestream.storage import decode_state
from tests.jobs.harness import ExampleJob, JobHarness
from tests.jobs.limit_cases import (
    OPEN,
    SELECT_ALL_OPEN,
    encode_records,
    make_names,
    make_target_copies,
)

TALL_JOB = ExampleJob(row_count=120_000, column_count=4)
TALL_TARGET = as_target(np.random.default_rng(0).normal(size=250_000))
OPEN_CHUNKS = encode_records(resolve_job_config(TALL_TARGET).to_message())


def test_chunks_may_be_duplicated_and_persist_across_restarts():
    harness = JobHarness()
    for pair in TALL_JOB.build_messages(2):
        chunks = encode_records(*pair)
        # The producer is killed before its last chunk, and then resends the whole message.
        for chunk in chunks[:-1] + chunks:
            harness.restart_partition()
            harness.send_record(*chunk)
    assert len(harness.records) > 8
    assert harness.get_decisions() == TALL_JOB.compute_decisions()
    assert not harness.get_blob_keys()


def test_two_sources_may_interleave_identical_chunks():
    harness = JobHarness()
    harness.send_message(TALL_JOB.build_open_message())
    columns, _ = TALL_JOB.build_block_message(1, 2)
    first, second = (encode_records(columns, RecordHeaders(source, None, 0, 2)) for source in "ab")
    harness.send_records(list(itertools.chain(*zip(first, second, strict=True))))
    harness.send_message(Finish({"a": 2, "b": 2}))
    status = harness.statuses["job"]
    assert (status.state, status.seen, status.rejected_messages) == ("finished", 4, 0)


@pytest.mark.parametrize("order", [(0, 0, 1, 1, 2, 2), (0, 1, 0, 2, 1, 2), (0, 1, 2, 0, 1, 2)])
def test_two_producers_may_interleave_the_chunks_of_one_open(order):
    assert len(OPEN_CHUNKS) == 3
    events = JobHarness().send_records([OPEN_CHUNKS[index] for index in order])
    assert [type(event) for event in events] == [Opened]


def test_missing_chunk_fails_the_job():
    open_chunks, block_chunks, finish_chunks = (
        encode_records(*pair) for pair in TALL_JOB.build_messages(4)
    )
    del block_chunks[1]
    events = JobHarness().send_records(open_chunks + block_chunks + finish_chunks)
    assert (events[1].reason, events[-1].reason) == ("missing-part", "gap")


def test_delete_removes_the_chunks_of_a_job_that_never_opened():
    harness = JobHarness()
    harness.send_record(*OPEN_CHUNKS[0])
    assert harness.get_blob_keys()
    harness.send_message(Delete())
    assert not harness.get_blob_keys()


def test_job_state_larger_than_a_record_is_stored_in_chunks():
    long_names = [name.ljust(490) for name in make_names(1400)]
    harness = JobHarness()
    harness.send_message(SELECT_ALL_OPEN)
    harness.send_message(make_target_copies(long_names))
    (state_key,) = harness.table.list_keys(b"head/")
    assert decode_state(harness.table[state_key], JobStateRecord).state > MAX_BODY_BYTES
    harness.restart_partition()
    harness.send_message(Finish())
    assert harness.statuses["job"].selected == long_names
    harness.restart_partition()
    harness.send_message(Delete())
    assert not harness.get_blob_keys()


def test_large_discarded_event_is_split_over_records():
    long_names = [name.ljust(500, "\0") for name in make_names(700)]
    harness = JobHarness(validate=False)
    harness.send_message(OPEN)
    assert len(harness.send_message(Columns(long_names, [[0.0] * 16] * 700))) > 1
    decisions = harness.get_decisions()
    assert [(decision.seq, decision.feature) for decision in decisions] == [*enumerate(long_names)]
    assert harness.send_message(Column("next", [0.0] * 16))[0].seq == 700
