"""Invalid and malformed messages are rejected without affecting any job."""

import logging

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from featurestream.protocol import messages
from featurestream.protocol.events import REJECTION_REASONS, Rejected
from featurestream.protocol.messages import Column, Columns, Open
from featurestream.protocol.records import RecordHeaders
from featurestream.settings import METHODS
from tests.jobs.harness import ExampleJob, JobHarness, get_reasons
from tests.jobs.mutation import HEADER_NAMES, generate_episode

EXAMPLE = ExampleJob()
COLUMN = messages.encode_message(Column("extra", [0.0] * 120))
SECOND_CHUNK_HEADERS = RecordHeaders(message="m", part=1, parts=2).to_kafka()
# The key, value and headers of a record, and the reason for its rejection.
BAD_RECORDS = {
    "not a message": (b"job", b"hello", [], "undecodable"),
    "empty": (b"job", b"", [], "undecodable"),
    "truncated": (b"job", COLUMN[:-3], [], "undecodable"),
    "pickle": (b"job", b"\x80\x04K\x01.", [], "undecodable"),
    "unknown field": (b"job", b'{"type": "finish", "now": true}', [], "undecodable"),
    "non-integer header": (b"job", COLUMN, [("first", b"soon")], "undecodable"),
    "version": (b"job", b'{"type": "merge", "version": 2}', [], "unsupported-version"),
    "wrong length": (b"job", messages.encode_message(Column("short", [1.0, 2.0])), [], "invalid"),
    "mixed values": (
        b"job",
        messages.encode_message(Column("mixed", [1.0, "a"] * 60)),
        [],
        "invalid",
    ),
    "unknown method": (
        b"job",
        messages.encode_message(Open([0.0, 1.0], method="no")),
        [],
        "invalid",
    ),
    "unknown job": (b"unknown", COLUMN, [], "unknown-job"),
    "no key": (None, COLUMN, [], "no-key"),
    "binary key": (b"\xff", COLUMN, [], "no-key"),
    "wrong partition": (b"misrouted", COLUMN, [], "wrong-partition"),
    "missing first chunk": (b"job", b"x", SECOND_CHUNK_HEADERS, "missing-part"),
}

fuzz_settings = settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.mark.parametrize(
    ("key", "value", "headers", "reason"), BAD_RECORDS.values(), ids=BAD_RECORDS
)
def test_bad_record_is_rejected_and_all_jobs_continue(key, value, headers, reason):
    harness = JobHarness(partitioner=lambda key: int(key == b"misrouted"))
    for index, pair in enumerate(EXAMPLE.build_messages(30)):
        if index == 2:
            (event,) = harness.send_record(key, value, headers)
        for job in "job", "other":
            harness.send_message(*pair, job=job)
    assert (type(event), event.reason) == (Rejected, reason)
    assert (event.topic, event.partition, event.offset) == ("features", 0, 4)
    assert event.cause
    assert reason in REJECTION_REASONS
    assert harness.get_decisions() == harness.get_decisions("other") == EXAMPLE.compute_decisions()
    assert harness.statuses["job"].rejected_messages == (key == b"job")


def test_column_after_finish_does_not_change_the_selection():
    harness = JobHarness()
    harness.send_messages(EXAMPLE.build_messages(60))
    selected = harness.statuses["job"].selected
    assert get_reasons(harness.send_message(COLUMN)) == ["job-ended"]
    assert harness.statuses["job"].selected == selected


@pytest.mark.parametrize(
    ("method", "reason"),
    [(method, "duplicate-name") for method in METHODS]
    + [(method, "infinite") for method in METHODS if method != "sieve"],
)
def test_rejection_of_one_column_names_it(method, reason):
    example = ExampleJob(method)
    *messages_before, finish = example.build_messages(60)
    harness = JobHarness()
    harness.send_messages(messages_before)
    name = harness.statuses["job"].selected[0] if reason == "duplicate-name" else "with-infinity"
    (event,) = harness.send_message(Column(name, [np.inf, *range(119)]))
    assert (type(event), event.reason, event.feature, event.offset) == (Rejected, reason, name, 2)
    harness.send_message(*finish)
    decisions = harness.get_decisions()
    features = [decision.feature for decision in decisions if decision.type != "rejected"]
    assert features == [decision.feature for decision in example.compute_decisions()]


@pytest.mark.parametrize("body", [b"noise", COLUMN, b'{"type": "finish"}'])
def test_rejected_block_does_not_cause_a_gap(body):
    open_pair, (_, headers), *remaining = EXAMPLE.build_messages(30)
    harness = JobHarness()
    harness.send_messages([open_pair, (body, headers), *remaining])
    status = harness.statuses["job"]
    assert (status.state, status.seen, status.rejected_messages) == ("finished", 30, 1)


@pytest.mark.parametrize(
    "target", [[], [1.0], [None] * 9, [0.1, np.nextafter(0.1, 1).item()] * 9], ids=len
)
def test_degenerate_target_is_rejected_with_its_cause(target):
    kept = Columns(["kept"], [list(map(float, range(len(target))))])
    (event,) = JobHarness().send_message(Open(target, "number", keep=kept))
    assert "needs at least" in event.cause or "constant" in event.cause


def assert_deterministic_without_errors(records, caplog):
    """Assert that no exception is logged, and that restarts and batching change no event."""
    harness = JobHarness()
    for restart, *record in records:
        if restart:
            harness.restart_partition()
        harness.send_record(*record)
    single_batch = JobHarness(validate=False)
    single_batch.process_records(harness.records)
    assert not [entry for entry in caplog.records if entry.levelno >= logging.ERROR]
    assert single_batch.events == harness.events


@fuzz_settings
@given(seed=st.integers(0, 1000))
def test_partition_handles_mutated_jobs(caplog, seed):
    assert_deterministic_without_errors(generate_episode(seed), caplog)


@fuzz_settings
@given(
    records=st.lists(
        st.tuples(
            st.booleans(),
            st.sampled_from([b"job", b"job", b"other", None]),
            st.binary(max_size=20) | st.sampled_from([COLUMN, b'{"type": "delete"}']),
            st.lists(
                st.tuples(st.sampled_from(HEADER_NAMES), st.sampled_from([b"0", b"1", b"2", None]))
            ),
        )
    )
)
def test_partition_handles_arbitrary_records(caplog, records):
    open_record = False, b"job", messages.encode_message(EXAMPLE.build_open_message()), []
    assert_deterministic_without_errors([open_record, *records], caplog)
