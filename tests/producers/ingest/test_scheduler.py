from featurestream_producers.ingest.scheduler import InsufficientWindow, WindowJob
from tests.producers.ingest.file_harness import (
    EVENT_LABELS,
    SENSORS,
    build_windows,
    get_features,
    get_target,
    make_index_readings,
)


def build_failure_windows(directory, failure_times, reach=1000, missing_times=()):
    """Return the windows by their end. Each needs two failures."""
    toml = f"window = 50\n{SENSORS}{EVENT_LABELS}horizon = 3\nfailures = 2\nreach = {reach}"
    labels = [{"time": time, "event": "down"} for time in failure_times]
    windows = build_windows(directory, toml, make_index_readings(400, missing_times), labels)
    return {scheduled.window.end: scheduled for scheduled in windows}


def select_jobs(windows):
    return {end: job for end, job in windows.items() if isinstance(job, WindowJob)}


def test_window_extends_backward_only_until_it_has_enough_failures(tmp_path):
    windows = build_failure_windows(tmp_path, [30, 140, 260, 280])
    assert windows[100].cause.startswith("1 of the 2 failures needed")
    starts = {end: job.window.start for end, job in select_jobs(windows).items()}
    assert starts == {150: 0, 200: 0, 250: 0, 300: 250, 350: 250, 400: 250}
    positive_rows = get_features(windows[200])["row.value"][get_target(windows[200]) == 1]
    assert positive_rows.tolist() == [27, 28, 29, 137, 138, 139]


def test_window_is_insufficient_if_its_failures_are_beyond_reach(tmp_path):
    windows = build_failure_windows(tmp_path, [30, 140], reach=200)
    assert list(select_jobs(windows)) == [150, 200]


def test_events_of_one_outage_count_as_one_failure(tmp_path):
    windows = build_failure_windows(tmp_path, [30, 30, 31, 33, 35])
    assert set(map(type, windows.values())) == {InsufficientWindow}


def test_failure_without_preceding_readings_does_not_count(tmp_path):
    windows = build_failure_windows(tmp_path, [30, 140, 260], missing_times=range(130, 145))
    assert isinstance(windows[300], WindowJob)
    assert windows[300].window.start == 0
