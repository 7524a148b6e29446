"""Runs the example consumer as a subprocess, against a worker on Apache Kafka."""

import subprocess
import sys
from pathlib import Path

import joblib
import pandas as pd

from featurestream.worker.worker import Worker
from tests.jobs.harness import ExampleJob
from tests.services.processes import build_environment
from tests.services.topics import send_messages, wait_for_status

SCRIPT_PATH = Path(__file__).parents[2] / "examples" / "retrain.py"


def test_model_is_retrained_for_each_new_selection(kafka, tmp_path):
    example = ExampleJob()
    table_path, model_path = tmp_path / "table.csv", tmp_path / "model.joblib"
    frame = pd.DataFrame(example.values, columns=list(example.table.names))
    frame.assign(y=frame["x57"] > 0).to_csv(table_path, index=False)
    messages = example.build_messages(30)
    command = [sys.executable, SCRIPT_PATH, "job", table_path, "y", model_path, "--every", "0.1"]
    environment = build_environment(kafka.connection, OMP_NUM_THREADS="1")
    with Worker(kafka, tmp_path / "state").run_in_background():
        selections = [wait_for_status(kafka, send_messages(kafka, messages[:2])).selected]
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                for batch in messages[2:3], messages[3:]:
                    assert process.stdout.readline() == f"Trained on {selections[-1]}.\n"
                    assert list(joblib.load(model_path).feature_names_in_) == selections[-1]
                    selections.append(wait_for_status(kafka, send_messages(kafka, batch)).selected)
                assert (process.wait(60), process.stdout.read()) == (0, "")
            finally:
                process.kill()
    assert selections[0] != selections[1] == selections[2]
