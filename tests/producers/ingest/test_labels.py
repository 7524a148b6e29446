import numpy as np
import pytest

from featurestream_producers.ingest import rebuild
from tests.producers.ingest.file_harness import (
    EVENT_LABELS,
    SENSORS,
    VALUE_LABELS,
    build_windows,
    get_features,
    get_target,
    make_index_readings,
    write_inputs,
)

RECOVERY = 'recovery = { event = "up" }\n'


def parse_timeline(timeline):
    """Return the events of one character per second: "v" is a failure, and "^" a recovery."""
    events = {"v": "down", "^": "up"}
    return [
        {"time": time, "event": events[symbol]}
        for time, symbol in enumerate(timeline)
        if symbol in events
    ]


@pytest.mark.parametrize(
    ("settings", "timeline", "expected"),
    [
        (RECOVERY, ".....v...^......", "00011-----0000--"),
        (RECOVERY + "wait = 3", ".....v...^......", "00011-----0-----"),
        (RECOVERY + "wait = 9", "..............v.", "00000-------11--"),
        (RECOVERY, ".....v..........", "00011-----------"),
        (RECOVERY, ".^...v.v.^..^...", "00011-----0000--"),
        (RECOVERY, "...v.^.v.^......", "011---1---0000--"),
        (RECOVERY + "downtime = 1", ".....v......^...", "00011--------0--"),
        ("", ".....v..........", "00011---000000--"),
        ("downtime = 3", ".....v..v.......", "00011-------00--"),
    ],
)
def test_row_is_positive_if_a_failure_is_within_the_horizon(tmp_path, settings, timeline, expected):
    config = write_inputs(tmp_path, f"{SENSORS}{EVENT_LABELS}horizon = 2\n{settings}")
    frame = rebuild(config, [], sensors=make_index_readings(16), labels=parse_timeline(timeline))
    actual = "".join("-" if np.isnan(value) else f"{value:.0f}" for value in frame["failure"])
    assert actual == expected


def test_failure_labels_only_its_entity(tmp_path):
    config = write_inputs(tmp_path, f'entity = "m"\n{SENSORS}{EVENT_LABELS}horizon = 2')
    readings = [reading | {"m": name} for reading in make_index_readings(16) for name in "ab"]
    failures = [{"time": 5, "event": "down", "m": name} for name in ("b", "unknown")]
    target = rebuild(config, [], sensors=readings, labels=failures)["failure"]
    assert target.groupby("m").sum().to_dict() == {"a": 0, "b": 2}


def test_value_label_is_the_target_of_the_row_one_horizon_earlier(tmp_path):
    labels = [{"time": time, "y": time * 1.5} for time in range(0, 100, 3)]
    toml = f"{SENSORS}{VALUE_LABELS}horizon = 4"
    (job,) = build_windows(tmp_path, toml, make_index_readings(100), labels)
    rows = get_features(job)["row.value"]
    assert rows.tolist() == list(range(2, 96, 3))
    np.testing.assert_array_equal(get_target(job), (rows + 4) * 1.5)
