"""Retrains a classifier whenever a job's selection changes, until the job ends.

python examples/retrain.py JOB TABLE.csv TARGET MODEL.joblib
"""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import joblib
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

from featurestream import Client, FeaturestreamError
from featurestream.errors import JobError


def watch_selection(client: Client, job: str, poll_interval: float) -> Iterator[list[str]]:
    """Yield each new selection. A status is a snapshot, so a burst of changes yields only once."""
    previous: set[str] | None = None
    while True:
        status = client.selection(job)
        if status is None and previous is not None:
            raise JobError(f"job {job!r} was deleted")
        if status is not None:
            # A windowed job continues after each window's run.
            has_ended = status.state != "open" and status.window is None
            if has_ended and status.state == "failed":
                raise JobError(f"job {job!r} failed: {status.cause!r}")
            if set(status.selected) != previous:
                previous = set(status.selected)
                yield status.selected
            if has_ended:
                return
        time.sleep(poll_interval)


def train_model(table_path: Path, features: list[str], target: str, model_path: Path) -> None:
    frame = pd.read_csv(table_path, usecols=[*features, target]).dropna(subset=target)
    text_columns = frame[features].select_dtypes(exclude="number").columns
    X = frame[features].astype(dict.fromkeys(text_columns, "category"))
    model = HistGradientBoostingClassifier().fit(X, frame[target])
    # Replace the file atomically, so that a model server never reads a partial one.
    temporary_path = model_path.with_name(f"{model_path.name}.new")
    joblib.dump(model, temporary_path)
    temporary_path.replace(model_path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="the job to follow")
    parser.add_argument("table", type=Path, help="the CSV file with the training data")
    parser.add_argument("target", help="the name of the target column")
    parser.add_argument("model", type=Path, help="the file to write the model to")
    parser.add_argument("--every", type=float, default=5, help="the poll interval in seconds")
    arguments = parser.parse_args()
    for features in watch_selection(Client(), arguments.job, arguments.every):
        if features:
            train_model(arguments.table, features, arguments.target, arguments.model)
            print(f"Trained on {features}.", flush=True)
        else:
            print("No feature is selected; the model is unchanged.", flush=True)


if __name__ == "__main__":
    try:
        main()
    except FeaturestreamError as error:
        sys.exit(f"Error: {error}")
