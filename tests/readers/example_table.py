"""Example data that the tests write in each file format."""

import numpy as np
import pandas as pd

from featurestream.readers import ReadOptions, load


def generate_matrix():
    rng = np.random.default_rng(0)
    return rng.normal(size=(12, 5)).round(3) * (rng.random((12, 5)) < 0.7)


def generate_frame():
    """Return 300 rows in which ``Outcome`` depends on ``b`` and ``town``."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 4)).round(2), columns=[*"abcd"])
    frame["town"] = rng.choice(["Oslo", "Lima", "Pune"], 300)
    risk = frame["b"] + 2 * (frame["town"] == "Lima") + rng.normal(0, 0.5, 300)
    frame.loc[5, "b"] = np.nan
    return frame.assign(Outcome=np.where(risk > 0.7, "ill", "well"))


X = generate_matrix()
Y = np.arange(12) % 3
FRAME = generate_frame()
CSV_TEXT = FRAME.to_csv(index=False)
IDS = {"text": [f"S{row}" for row in range(300)], "numbers": range(1000, 1300)}


def load_path(path, *targets, **options):
    return load(str(path), ReadOptions(targets, **options))


def assert_matches_example(dataset):
    np.testing.assert_array_equal(dataset.features.to_block().values.T, X)
    np.testing.assert_array_equal(dataset.target.columns.values[0], Y)
