"""`groups`, `sample_weight` and `baseline` reach Sieve from every interface."""

import copy
import inspect
import json

import numpy as np
import pandas as pd
import pytest
import sklearn
from click.testing import CliRunner
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline

from featurestream import InputError, Sieve, Stream, evaluate
from featurestream.cli import featurestream
from featurestream.client.event_stream import read_events
from featurestream.protocol.events import get_decisions
from featurestream.settings import METHODS
from tests.jobs.harness import JobHarness, check_schema
from tests.recording_method import RecordingMethod
from tests.test_estimators import SELECTORS

ROW_COUNT = 300
OPTIONS = "--target", "y", "--groups", "customer", "--sample-weight", "weight"
OPTIONS += "--baseline", "prediction_*"

pytestmark = pytest.mark.filterwarnings("ignore:No features were selected")


def create_table():
    """Return a table whose target depends on `known`, which the baseline has, and on `new`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["known", "new", "noise"])
    return table.assign(
        customer=[f"customer {row // 2}" for row in range(ROW_COUNT)],
        weight=np.arange(ROW_COUNT) % 5 / 2,
        prediction_low=table.known - 1,
        prediction_high=table.known + rng.random(ROW_COUNT),
        y=table.known + table.new + rng.normal(size=ROW_COUNT) / 2,
    ).round(3)


TABLE = create_table()
X = TABLE[["known", "new", "noise"]]
METADATA = {
    "groups": TABLE.customer,
    "sample_weight": TABLE.weight,
    "baseline": TABLE[["prediction_low", "prediction_high"]],
}


@pytest.fixture
def recorded_methods(monkeypatch):
    """Replace Sieve with `RecordingMethod`, and return the list of its instances."""
    spec = METHODS["sieve"]._replace(class_path="tests.recording_method:RecordingMethod")
    monkeypatch.setitem(METHODS, "sieve", spec)
    monkeypatch.setattr(RecordingMethod, "instances", [], raising=False)
    return RecordingMethod.instances


@pytest.fixture
def table_path(tmp_path):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


def run_command(*arguments):
    result = CliRunner().invoke(featurestream, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def assert_received(method, table=TABLE):
    """Assert that `method` received the rows of `table` that have a positive weight."""
    expected, target = table[table.weight > 0], method.target
    np.testing.assert_array_equal(target.columns.values[0], expected.y)
    np.testing.assert_array_equal(target.sample_weight, expected.weight)
    np.testing.assert_array_equal(target.baseline.values.T, expected.filter(like="prediction"))
    np.testing.assert_array_equal(
        *(pd.factorize(ids)[0] for ids in (target.groups, expected.customer))
    )
    assert list(method.columns) == list(X)
    np.testing.assert_array_equal(method.columns["new"], expected.new)


def test_fit(recorded_methods):
    Sieve().fit(X, TABLE.y, **METADATA)
    assert_received(*recorded_methods)


def test_saved_and_copied_stream(recorded_methods, tmp_path):
    Sieve().start(TABLE.y, **METADATA).save(tmp_path / "stream")
    copy.deepcopy(Stream.load(tmp_path / "stream")).add_columns(X)
    assert_received(recorded_methods[-1])


def test_pipeline_with_prefixed_parameters(recorded_methods):
    parameters = {f"sieve__{name}": values for name, values in METADATA.items()}
    make_pipeline(Sieve(), DummyRegressor()).fit(X, TABLE.y, **parameters)
    assert_received(*recorded_methods)


def test_cross_validation_with_metadata_routing(recorded_methods):
    splitter = GroupKFold(2)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            Sieve().set_fit_request(**dict.fromkeys(METADATA, True)),
            DummyRegressor().set_fit_request(sample_weight=False),
        )
        scoring = {"constant": lambda *_: 0.0}
        cross_validate(pipeline, X, TABLE.y, cv=splitter, params=METADATA, scoring=scoring)
    folds = splitter.split(X, groups=TABLE.customer)
    for method, (train_rows, _) in zip(recorded_methods, folds, strict=True):
        assert_received(method, TABLE.iloc[train_rows])


@pytest.mark.parametrize("selector", SELECTORS, ids=repr)
def test_only_sieve_declares_the_parameters(selector):
    expected = METADATA.keys() if isinstance(selector, Sieve) else set()
    assert selector.get_metadata_routing().fit.requests.keys() == expected
    assert inspect.signature(selector.start).parameters.keys() - {"y", "keep"} == expected


def test_json_open_message_and_restart(recorded_methods):
    baseline = METADATA["baseline"]
    open_message = {
        "type": "open",
        "target": TABLE.y.tolist(),
        "groups": TABLE.customer.tolist(),
        "sample_weight": TABLE.weight.tolist(),
        "baseline": {"names": list(baseline), "values": baseline.T.to_numpy().tolist()},
    }
    harness = JobHarness()
    (opened,) = harness.send_message(open_message)
    assert (opened.rows, opened.rows_without_target) == (240, 60)
    assert (opened.settings["model"], opened.settings["min_features"]) == ("auto", 0)
    harness.restart_partition()
    harness.send_message({"type": "columns", "names": list(X), "values": X.T.to_numpy().tolist()})
    assert_received(recorded_methods[-1])
    open_message["baseline"] = TABLE.prediction_low.tolist()
    check_schema("message", json.dumps(open_message))
    assert [event.reason for event in harness.send_message(open_message)] == ["conflict"]


def test_select_excludes_the_columns_but_writes_them(recorded_methods, table_path, tmp_path):
    run_command("select", table_path, *OPTIONS, "--output", tmp_path / "output.csv")
    assert_received(*recorded_methods)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "output.csv"), TABLE.drop(columns=X))


def test_group_column_can_also_be_kept(recorded_methods, table_path):
    run_command("select", table_path, *OPTIONS, "--keep", "customer")
    assert recorded_methods[0].kept.names == ["customer"]
    assert_received(*recorded_methods)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--groups y", "'y' is the target, so it cannot be passed to --groups"),
        ("--baseline new --ignore new", "'new' is passed to both --baseline and --ignore"),
        ("--groups custmer", "no column named 'custmer'"),
        ("--sample-weight prediction_*", "sample_weight has 2 columns, expected 1"),
        ("--sample-weight noise", "sample_weight must be finite and non-negative"),
        ("--groups customer --method conind", "conind does not support groups; use sieve"),
        ("--min-features 3 --max-features 2", "min_features=3 exceeds max_features=2"),
    ],
)
def test_invalid_options_are_reported(table_path, options, message):
    with pytest.raises(InputError, match=message):
        run_command("select", table_path, "--target", "y", *options.split())


def test_evaluate_passes_the_training_groups(recorded_methods):
    evaluate(X, TABLE.y, "sieve", split_by_group=TABLE.customer, folds=2, curves=False)
    assert recorded_methods
    for method in recorded_methods:
        np.testing.assert_array_equal(method.target.groups, np.arange(ROW_COUNT // 2) // 2)


def test_evaluate_withholds_the_groups_from_other_methods():
    methods = "conind", "hiton-mb"
    result = evaluate(X, TABLE.y, methods, split_by_group=TABLE.customer, folds=2, curves=False)
    assert set(methods) <= {selector.name for selector in result.contenders}


@pytest.mark.parametrize("command", ["select", "run"])
def test_sieve_gives_the_same_decisions_as_in_python(table_path, tmp_path, command):
    selector = Sieve().fit(X, TABLE.y, **METADATA)
    assert selector.selected_ == ["new"]
    run_command(command, table_path, *OPTIONS, "--events", tmp_path / "events")
    events = read_events(tmp_path / "events")
    decisions = [decision for event in events for decision in get_decisions(event)]
    assert decisions == list(selector.decisions_)
