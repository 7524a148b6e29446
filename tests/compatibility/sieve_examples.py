"""The data of the streams in ``version1/sieve``. It must not change, since they hold part of it."""

from typing import NamedTuple

import numpy as np

# The streams buffer 16 columns, so the rounds at 16 and 64 columns precede this count.
SAVED_COLUMN_COUNT = 70
OPEN_EXAMPLE_NAMES = "number", "kept", "classes"

_ROW_COUNT = 200
_COLUMN_COUNT = 90


class SieveExample(NamedTuple):
    """The target depends on the columns whose names start with ``true``, and on ``kept``."""

    target: np.ndarray
    columns: dict
    kept: dict | None = None

    def get_columns(self, start, stop=None):
        return dict(list(self.columns.items())[start:stop])


def create_sieve_example(name):
    rng = np.random.default_rng(1)
    numeric, missing, late, age, noise = rng.normal(size=(5, _ROW_COUNT))
    few, many, site = (rng.integers(count, size=_ROW_COUNT) for count in (4, 12, 3))
    kept, target = None, numeric + late + 0.3 * noise
    true_columns = {
        2: ("proxy", numeric + 0.5 * rng.normal(size=_ROW_COUNT)),
        30: ("true-numeric", numeric + 0.5 * age * (name == "kept")),
        80: ("true-late", late),
    }
    if name == "classes":
        target = target > 0
    elif name == "finished":
        target += 2 * missing * age
        true_columns |= {7: ("true-left", missing), 9: ("true-right", age)}
    else:
        target += missing + 2.0 * (few % 2) + 2.0 * (many % 3 == 0)
        true_columns |= {
            5: ("true-missing", np.where(rng.random(_ROW_COUNT) < 0.1, np.nan, missing)),
            20: ("true-few-levels", _format_levels(few)),
            40: ("true-many-levels", _format_levels(many)),
        }
    if name == "kept":
        kept, target = {"age": age, "site": _format_levels(site)}, target + age + site
    columns = [_create_noise_column(rng, index) for index in range(_COLUMN_COUNT)]
    for index, column in true_columns.items():
        columns[index] = column
    return SieveExample(target, dict(columns), kept)


def _create_noise_column(rng, index):
    level_count = (0, 3, 60)[index % 3]
    is_missing = rng.random(_ROW_COUNT) < 0.1 * (index % 2)
    if not level_count:
        return f"noise-numeric-{index}", np.where(is_missing, np.nan, rng.normal(size=_ROW_COUNT))
    levels = _format_levels(rng.integers(level_count, size=_ROW_COUNT))
    return f"noise-{level_count}-levels-{index}", np.where(is_missing, None, levels)


def _format_levels(codes):
    return np.array([f"level {code}" for code in codes], object)
