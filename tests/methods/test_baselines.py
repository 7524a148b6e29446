"""OSFS, Fast-OSFS, SAOLA and alpha-investing, against oracles and reference selections."""

import json
from functools import partial

import numpy as np
import pytest

from benchmarks.public_sets import SINGLE_LABEL
from benchmarks.time_order import generate_ar1_series
from featurestream import AlphaInvesting, Stream
from featurestream.columns import as_target
from featurestream.job_config import resolve_job_config
from featurestream_producers.replay import ReplayProducer, TableSource
from tests.methods.test_conind import make_numeric_data
from tests.oracles import baselines

ORACLES = {
    "osfs": baselines.run_osfs,
    "fast-osfs": partial(baselines.run_osfs, is_fast=True),
    "saola": baselines.run_saola,
    "alpha-investing": baselines.run_alpha_investing,
}
every_baseline = pytest.mark.parametrize("method", ORACLES)


def select_positions(method, target, columns):
    stream = Stream(resolve_job_config(target, method))
    stream.add_columns(columns)
    return stream.get_selected_positions()


def iter_reference_cases(public_data, method):
    selections = json.loads((public_data.parent / "expected.json").read_text())[method]
    for name, expected in selections.items():
        yield name, SINGLE_LABEL[name].load(public_data), expected


@every_baseline
@pytest.mark.parametrize("seed", range(6))
def test_selection_matches_oracle(method, seed):
    X, y = make_numeric_data(seed, column_count=20)
    assert select_positions(method, as_target(y), X) == ORACLES[method](X, y)


def test_alpha_investing_conditions_on_all_members_and_spends_wealth_on_constants():
    X = np.random.default_rng(0).normal(size=(600, 90))
    X[:, ::3] = 1.0
    y = X[:, :80] @ np.linspace(2, 1, 80) + X[:, -1]
    y += 3 * np.random.default_rng(1).normal(size=600)
    selected = AlphaInvesting().fit(X, y).get_support(indices=True).tolist()
    assert selected == baselines.run_alpha_investing(X, y)
    assert len(selected) > 32


@every_baseline
def test_selections_match_reference(public_data, method):
    for name, dataset, expected in iter_reference_cases(public_data, method):
        assert select_positions(method, dataset.target, dataset.features) == expected, name


@pytest.mark.parametrize("cluster", ["kafka"], indirect=True)
def test_selections_through_kafka_match_reference(public_data, cluster, worker):
    for method in ORACLES:
        for name, dataset, expected in iter_reference_cases(public_data, method):
            source = TableSource(name, dataset.features)
            with ReplayProducer(cluster, f"{method}-{name}") as replay:
                replay.open_job(resolve_job_config(dataset.target, method).to_message(), wait=True)
                replay.send_source(source)
                replay.finish_job(source)
                status = replay.wait_for_result(finished=True)
            assert status.selected == [dataset.features.names[position] for position in expected]


@pytest.mark.parametrize("method", ["conind", "osfs", "fast-osfs", "saola", "alpha-investing"])
@pytest.mark.parametrize(
    ("ar_coefficient", "time_ordered", "has_note"),
    [(0.95, False, True), (0.95, True, False), (0.0, False, False)],
)
def test_summary_reports_undeclared_dependence(method, ar_coefficient, time_ordered, has_note):
    series = generate_ar1_series(np.random.default_rng(0), 1000, 6, ar_coefficient)
    target = as_target(series[:, 0] + 2 * series[:, 1])
    stream = Stream(resolve_job_config(target, method, {"time_ordered": time_ordered}))
    stream.add_columns(series[:, 1:])
    assert any("rows look dependent" in note for note in stream.summary().notes) == has_note
