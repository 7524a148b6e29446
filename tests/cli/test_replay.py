"""A job's lifecycle, through `replay`, `finish` and `delete`."""

import json
import re
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from featurestream import Client, ConInd
from featurestream.errors import JobError
from featurestream.protocol.events import Deleted
from featurestream.worker.worker import Worker
from tests.services.processes import build_environment, run_featurestream, wait_until

# The broker has acknowledged the first 1,000 columns, and may have received later ones.
CRASHING_COMMAND_LINE = """
import os, signal
from featurestream.cli import main
from featurestream.kafka.producer import MessageProducer

def send_message(producer, job, message, headers=None, original=MessageProducer.send_message):
    original(producer, job, message, headers)
    if headers and headers.first == 1_000:
        producer.flush()
    if headers and headers.first == 10_000:
        os.kill(os.getpid(), signal.SIGKILL)

MessageProducer.send_message = send_message
main()
"""


@pytest.fixture
def client(kafka, kafka_environment, tmp_path):
    with Worker(kafka, tmp_path / "state").run_in_background():
        yield Client()


def write_table(path, names, seed=0, row_count=80):
    """Return the command's arguments, X and y. Column 0 is cause ``seed`` of a fixed target."""
    causes = np.random.default_rng(99).normal(size=(row_count, 3))
    y = causes.sum(axis=1) > 0
    X = np.random.default_rng(seed).normal(size=(row_count, len(names)))
    X[:, 0] = causes[:, seed]
    header = ",".join([*names, "y"])
    np.savetxt(path, np.column_stack([X, y]), delimiter=",", header=header, comments="")
    return [path, "--target", "y", "--method", "conind"], X, y


def test_killed_replay_resumes_without_duplicate_decisions(client, cli, tmp_path):
    data, X, y = write_table(tmp_path / "wide.csv", [f"x{index}" for index in range(20_000)])
    command = [sys.executable, "-c", CRASHING_COMMAND_LINE, "replay", *data, "--job", "job"]
    environment = build_environment(client.connection)
    killed = subprocess.run([*command, "--block-size", "1"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    wait_until(lambda: (status := client.selection("job")) and status.seen > 0)
    assert 0 < cli("replay", *data, "--job", "job", "--json")["sent"] < 20_000
    assert list(client.decisions("job")) == list(ConInd().fit(X, y).decisions_)
    assert cli("replay", *data, "--job", "job", "--json")["sent"] == 0


@pytest.mark.parametrize("wait", [False, True])
def test_replay_does_not_import_numba(client, tmp_path, wait):
    data, _, _ = write_table(tmp_path / "table.csv", ["a", "b"])
    connection = client.connection
    options = ["--broker", connection.broker, "--keep", "b", "--job", "job", "--json"]
    if wait:
        options += ["--wait", "--events", tmp_path / "events", "--output", tmp_path / "out.csv"]
    result = run_featurestream(
        "replay", *data, *options, connection=connection, PYTHONPROFILEIMPORTTIME="1"
    )
    assert json.loads(result.stdout)["job"] == "job"
    imported = set(re.findall(r"\| +(\w+)", result.stderr))
    assert {"numpy", "confluent_kafka"} <= imported
    assert not imported & {"numba", "llvmlite"}


def test_several_producers_send_to_one_job_until_finish(client, cli, tmp_path):
    for seed, name in enumerate("abc"):
        data, _, _ = write_table(tmp_path / f"{name}.csv", [name, f"noise-{name}"], seed)
        status = cli("replay", *data, "--job", "job", "--keep-open", "--wait", "--json")
        assert (status["state"], status["seen"]) == ("open", 2 * seed + 2)
    result = cli("finish", "job", "--json")
    assert (result["state"], result["selected"]) == ("finished", ["a", "b", "c"])
    assert cli("finish", "job", "--json")["selected"] == ["a", "b", "c"]


@pytest.mark.parametrize("wait", [[], ["--wait"]])
def test_replay_reports_conflict_with_existing_job(client, cli, tmp_path, wait):
    data, _, _ = write_table(tmp_path / "table.csv", ["a", "b"])
    first = cli("replay", *data, "--job", "job", "--wait", "--json")
    command = ["replay", *data, "--job", "job", *wait]
    with pytest.raises(JobError, match="other settings or another target"):
        cli(*command, "--alpha", "0.01")
    with pytest.raises(JobError, match="has finished, and accepts no more columns"):
        cli(*command, "--source", "more")
    write_table(tmp_path / "table.csv", ["a", "b"], seed=1)
    with pytest.raises(JobError, match=r"other data as source 'table\.csv'"):
        cli(*command)
    assert client.selection("job").selected == first["selected"]


def test_name_of_deleted_job_starts_new_run(client, cli, tmp_path):
    first, _, _ = write_table(tmp_path / "table.csv", ["a", "b"])
    cli("replay", *first, "--job", "job", "--wait")
    assert cli("delete", "job") == "Deleted job job.\n"
    assert client.selection("job") is None
    second, _, _ = write_table(tmp_path / "table.csv", ["c", "d"], seed=1)
    assert cli("replay", *second, "--job", "job", "--wait", "--json")["selected"] == ["c"]
    assert [decision.feature for decision in client.decisions("job")] == ["c", "d"]


@pytest.mark.parametrize("command", ["finish", "delete"])
def test_ending_unknown_job_raises(client, cli, command):
    with pytest.raises(JobError, match="no job of this name"):
        cli(command, "unknown")


def test_only_job_with_expire_after_expires(client, cli, tmp_path):
    data, _, _ = write_table(tmp_path / "table.csv", ["a", "b"])
    cli("replay", *data, "--job", "permanent", "--keep-open")
    with suppress(JobError):  # On a slow machine the job expires before the replay ends.
        cli("replay", *data, "--job", "expiring", "--keep-open", "--expire-after", "1")
    deletion = next(event for event in client.events() if isinstance(event, Deleted))
    assert (deletion.job, deletion.expired) == ("expiring", True)
    assert client.selection("permanent").state == "open"
