"""The command line as a process: exit codes, start-up, and commands that run side by side."""

import json
import subprocess
import sys
from urllib.request import urlopen

import pytest

from tests.services.ports import reserve_port
from tests.services.processes import WorkerProcess, run_featurestream


def run_python(*lines):
    command = [sys.executable, "-c", "\n".join(lines)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "absent.csv"], "absent.csv"),
        (["run", "sample:wdbc", "--target", "diagnsis"], "diagnsis"),
        (["run", "sample:wdbc", "--method", "conind", "--alpha", "2"], "alpha"),
        (["select", "sample:wdbc", "--method", "conind", "--window", "5"], "no setting `window`"),
        (["select", "sample:wdbc", "--method", "magic"], "unknown method 'magic'"),
        (["select", "sample:multilabel", "--method", "conind"], "oslgc"),
        (["select", "sample:wdbc", "--events", "absent/events.jsonl"], "cannot write"),
    ],
)
def test_invalid_input_exits_with_code_2_and_names_cause(arguments, cause):
    result = run_featurestream(*arguments, exit_code=2)
    assert cause in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("command", [["run", "sample:wdbc"], ["worker"], ["watch"]])
def test_unreachable_broker_error_names_address(command):
    address = f"127.0.0.1:{reserve_port()}"
    result = run_featurestream(*command, "--broker", address, exit_code=2)
    assert f"cannot reach the broker at {address}" in result.stderr
    assert "refused" in result.stderr


def test_help_and_read_only_commands_do_not_import_numpy():
    modules = "featurestream.cli, featurestream.cli.formatting, featurestream.client"
    assert run_python(f"import sys, {modules}", "print('numpy' in sys.modules)") == "False\n"


def test_compilation_is_reported_once():
    output = run_python(
        "import numba",
        "from featurestream.warmup import register_compilation_callback",
        "register_compilation_callback(print)",
        "numba.njit(lambda: 1)(), numba.njit(lambda: 2)()",
    )
    assert output == "Compiling for this machine. Each method does so once.\n"


def test_second_run_compiles_nothing():
    command = [sys.executable, "-m", "featurestream", "run", "sample:wdbc"]
    for _ in range(2):
        result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert result.stderr == ""


def test_replay_worker_and_watch_run_as_separate_processes(kafka, tmp_path):
    connection = kafka.connection
    port = reserve_port()
    replay = ["replay", "sample:wdbc", "--method", "conind", "--job", "cancer"]
    output = run_featurestream(*replay, connection=connection).stdout
    assert output.startswith("Sent 30 columns to job cancer. No worker has responded yet")
    with WorkerProcess(connection, tmp_path, "--metrics-port", port) as worker:
        lines = run_featurestream("watch", "cancer", connection=connection).stdout.splitlines()
        assert lines[0] == "opened: conind on 569 rows, for diagnosis"
        assert lines[-1] == "finished: 3 of 30 selected"
        assert "selected worst texture: relevant (z = 11.74, p = 8.1e-32)" in lines
        repeated = run_featurestream(*replay, "--wait", "--json", connection=connection)
        assert json.loads(repeated.stdout)["seen"] == 30
        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            assert b'featurestream_columns_total{method="conind"} 30.0' in page.read()
        worker.process.terminate()
        assert worker.process.wait(30) == 0
