"""Explanations from files of events."""

import json

import pytest

from featurestream.client.event_stream import write_events
from featurestream.client.explanation import explain_from_file
from featurestream.errors import InputError, JobError
from featurestream.protocol.messages import Delete
from featurestream.settings import METHODS
from tests.jobs.harness import ExampleJob, JobHarness, make_hour_window


def process_messages(*messages) -> JobHarness:
    harness = JobHarness(validate=False)
    for message in messages:
        harness.send_message(*message)
    return harness


def save_events(events, directory):
    write_events(events, directory / "events.jsonl")
    return directory / "events.jsonl"


@pytest.mark.parametrize("method", METHODS)
def test_explanation_has_library_decisions_for_every_feature(method, tmp_path):
    example = ExampleJob(method)
    harness = process_messages(*example.build_messages(20))
    path = save_events([*harness.events[:5], *harness.events], tmp_path)
    decisions = example.compute_decisions()
    selected = harness.statuses["job"].selected
    for name in example.table.names:
        explanation = explain_from_file(path, "job", name)
        expected = [decision for decision in decisions if decision.feature == name]
        assert (explanation.current.decisions, explanation.outcome) == (expected, expected[-1].type)
        assert explanation.current.rank == (selected.index(name) + 1 if name in selected else None)


def test_late_revision_of_older_window_does_not_become_active(tmp_path):
    first_hour, second_hour = make_hour_window(1), make_hour_window(2)
    harness = process_messages(
        *ExampleJob(seed=0).build_window_messages(second_hour),
        *ExampleJob(seed=1).build_window_messages(first_hour),
    )
    name = harness.statuses["job"].selected[0]
    explanation = explain_from_file(save_events(harness.events, tmp_path), "job", name)
    assert (explanation.outcome, explanation.standing.window) == ("selected", second_hour)
    assert (explanation.current.window, explanation.standing.complete) == (first_hour, True)


def test_reused_job_name_inherits_nothing_from_deleted_job(tmp_path):
    harness = process_messages(
        *ExampleJob().build_window_messages(make_hour_window(1)),
        (Delete(),),
        *ExampleJob(seed=1).build_messages(20),
    )
    explanation = explain_from_file(save_events(harness.events, tmp_path), "job", "x3")
    assert (explanation.standing, explanation.deleted, explanation.recipe) == (None, False, None)


def test_failed_job_has_void_outcome(tmp_path):
    example = ExampleJob()
    harness = process_messages(*example.build_messages(20)[:2])
    name = harness.statuses["job"].selected[0]
    harness.send_message(*example.build_block_message(40, 20))
    explanation = explain_from_file(save_events(harness.events, tmp_path), "job", name)
    assert (explanation.outcome, explanation.current.state) == ("void", "failed")


def test_duplicate_name_does_not_change_outcome_of_first_column(tmp_path):
    harness = process_messages(*ExampleJob().build_messages(60)[:2])
    name = harness.statuses["job"].selected[0]
    harness.send_message({"type": "column", "name": name, "values": list(range(120))})
    explanation = explain_from_file(save_events(harness.events, tmp_path), "job", name)
    assert explanation.outcome == "selected"
    assert explanation.current.decisions[-1].reason == "duplicate-name"


def test_similar_features_and_other_jobs_are_suggested(tmp_path):
    path = save_events(process_messages(*ExampleJob().build_messages(20)).events, tmp_path)
    with pytest.raises(JobError, match="no decision on 'X17 '; did you mean 'x17'"):
        explain_from_file(path, "job", "X17 ")
    with pytest.raises(InputError, match="has no job 'other'; it has 'job'"):
        explain_from_file(path, "other", "x17")


def test_byte_order_mark_and_whitespace_are_ignored(tmp_path):
    path = save_events(process_messages(*ExampleJob().build_messages(20)).events, tmp_path)
    expected = explain_from_file(path, "job", "x3")
    lines = [json.dumps(json.loads(line)) for line in path.read_text().splitlines()]
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert explain_from_file(path, "job", "x3") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot read"), (b"a,b\n", "line 1"), (b"\xff\xfe", "UTF-8"), (b"", "no events")],
)
def test_invalid_file_raises_with_cause(tmp_path, content, cause):
    path = tmp_path / "events.jsonl"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        explain_from_file(path, "job", "x")
