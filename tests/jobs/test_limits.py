"""Every limit is enforced just past its maximum, and reported by name."""

import re
from pathlib import Path

import msgspec
import numpy as np
import pytest

from featurestream import limits
from featurestream.columns import as_target
from featurestream.errors import LimitError
from featurestream.job_config import resolve_job_config
from featurestream.limits import Budget, Limit
from featurestream.protocol.events import Failed, Rejected
from featurestream.protocol.messages import JobLimits, Open
from featurestream.protocol.records import RecordHeaders
from featurestream.settings import METHODS
from featurestream.stream import Stream
from tests.jobs.harness import ExampleJob, JobHarness
from tests.jobs.limit_cases import (
    CASES,
    OPEN,
    TARGET,
    get_error_causes,
    is_limit_reported,
    make_names,
    make_target_copies,
)

LIMITS = [value for value in vars(limits).values() if isinstance(value, Limit)]


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.unit)
def test_exceeded_limit_is_reported_with_its_unit_and_maximum(limit):
    case = CASES[limit]()
    harness = JobHarness(validate=False)
    assert get_error_causes(harness.send_records(case.within_limit)) == []
    harness.validate = True
    events = harness.send_records(case.over_limit)
    assert is_limit_reported(events, limit, case), get_error_causes(events)
    assert events[-1].reason in ("limit", "too-many-categories")


def test_docs_list_every_limit_with_its_maximum():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    rows = re.findall(r"^\| ([\d,]+) \| (.+?) \|", page, re.MULTILINE)
    assert sorted(rows) == sorted((f"{limit.maximum:,}", limit.unit) for limit in LIMITS)


def test_job_cannot_increase_a_limit():
    job_limits = JobLimits(tests=limits.TESTS.maximum + 1)
    (event,) = JobHarness().send_message(Open(TARGET, limits=job_limits))
    assert event.reason == "limit"


def test_oversized_block_still_advances_the_high_water_mark():
    harness = JobHarness()
    harness.send_message(OPEN)
    oversized = RecordHeaders("s", None, 0, 5, message="m", parts=10**6)
    assert harness.send_record(b"job", b"chunk", oversized.to_kafka())[0].reason == "limit"
    harness.send_message(make_target_copies(["next"]), RecordHeaders("s", None, 5, 1))
    assert harness.statuses["job"].selected == ["next"]


def test_exhausted_test_budget_stops_in_the_middle_of_a_block():
    budget = Budget(tests=Limit("tests", 50))
    stream = Stream(resolve_job_config(as_target(TARGET), "conind", budget=budget))
    with pytest.raises(LimitError):
        stream.add_columns(np.random.default_rng(0).normal(size=(len(TARGET), 5000)))
    assert 50 < stream.method.test_count < 70


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("job_limits", [JobLimits(features=2), JobLimits(memory=1100)], ids=str)
def test_restarts_do_not_change_when_a_limit_is_exceeded(method, job_limits):
    example = ExampleJob(method, column_count=30)
    open_message = msgspec.structs.replace(example.build_open_message(), limits=job_limits)

    def collect_errors(restart):
        harness = JobHarness(validate=False)
        harness.send_message(open_message)
        for pair in example.iter_block_messages(1):
            if restart:
                harness.restart_partition()
            harness.send_message(*pair)
        errors = [event for event in harness.events if isinstance(event, Failed | Rejected)]
        return [(type(event), event.reason) for event in errors]

    assert collect_errors(restart=True) == collect_errors(restart=False) != []


def test_largest_status_fits_in_a_record():
    """The harness asserts the size of every record."""
    job = "\0" * limits.JOB_NAME_BYTES.maximum
    contents = [record[1:] for record in CASES[limits.RETAINED_NAME_BYTES]().within_limit]
    for source in make_names(limits.SOURCES.maximum):
        contents.append(
            (b"noise", RecordHeaders(source.ljust(91), None, 0, 2**62, 2**62).to_kafka())
        )
    contents.append((msgspec.json.encode({"type": "finish", "\0" * 2000: 0}), []))
    harness = JobHarness(validate=False)
    harness.send_records([(job.encode(), value, headers) for value, headers in contents])
    status = harness.statuses[job]
    assert (status.state, len(status.sources)) == ("open", limits.SOURCES.maximum)
    assert len(msgspec.json.encode(status)) > 850_000
