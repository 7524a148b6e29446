"""Resolving and validating a job's configuration, and converting it to and from a message."""

import subprocess
import sys

import msgspec
import numpy as np
import pytest

from featurestream import InputError, limits
from featurestream.columns import add_row_metadata, as_table, as_target
from featurestream.errors import LimitError
from featurestream.job_config import JobConfig, resolve_job_config
from featurestream.limits import Budget
from featurestream.protocol.messages import (
    Columns,
    JobLimits,
    Open,
    Packed,
    decode_message,
    encode_message,
)
from featurestream.protocol.records import Window
from featurestream.settings import METHODS, get_setting_names

Y = np.arange(40) % 2
NOISE = np.random.default_rng(0).normal(size=40)
NEWER_DEFAULTS = {"model": "auto", "min_features": 0}
ROW_METADATA = {
    "groups": [2**60 - row // 4 for row in range(40)],
    "sample_weight": [0.0, 0.5, 1.0, 2.0] * 10,
    "baseline": NOISE.tolist(),
}

RESOLVE_ALL_METHODS = """
import sys

from featurestream.columns import as_target
from featurestream.job_config import JobConfig, resolve_job_config
from featurestream.settings import METHODS

for method in METHODS:
    JobConfig.from_message(resolve_job_config(as_target([0, 1] * 20), method).to_message())
print(*sys.modules)
"""


def resolve_config(y=Y, **options):
    return resolve_job_config(as_target(y), **options)


def make_block(columns):
    return as_table(columns).to_block()


def test_resolving_imports_neither_numba_nor_a_method():
    output = subprocess.check_output([sys.executable, "-c", RESOLVE_ALL_METHODS], text=True)
    modules = set(output.split())
    assert "featurestream.job_config" in modules
    kernel_modules = {"featurestream.stream", "featurestream.methods", "featurestream.stats"}
    assert modules & {"numba", "llvmlite", *kernel_modules} == set()


def test_defaults():
    config = resolve_config()
    assert (config.method, config.budget, len(config.kept)) == ("sieve", Budget(), 0)
    message = config.to_message()
    assert (message.keep, message.window, message.expire_after) == (None, None, None)
    assert message.limits == JobLimits()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lasso"}, "unknown method 'lasso'"),
        ({"settings": {"alpha": 2}}, "alpha=2 for sieve: expected `float` < 1"),
        ({"settings": {"window": 5}}, "no setting `window`"),
        ({"settings": {"min_features": 51}}, "min_features=51 exceeds max_features=50"),
        ({"y": np.ones(40)}, "target is constant"),
        ({"y": np.r_[np.nan, np.ones(39)]}, "target is constant"),
        ({"y": [1.0, np.nan]}, "needs at least 2 rows with a known target"),
        ({"y": NOISE, "method": "oslgc"}, "a number; use one of: sieve, conind"),
        ({"kept": make_block({"short": NOISE[1:]})}, "'short' has 39 rows, but the target has 40"),
    ],
)
def test_invalid_config_raises_with_its_cause(options, message):
    with pytest.raises(InputError, match=message):
        resolve_config(**options)


def test_kept_column_count_is_limited():
    maximum = limits.KEPT_COLUMNS.maximum
    assert len(resolve_config(kept=make_block(np.ones((40, maximum)))).kept) == maximum
    with pytest.raises(LimitError, match=limits.KEPT_COLUMNS.unit):
        resolve_config(kept=make_block(np.ones((40, maximum + 1))))


@pytest.mark.parametrize("method", METHODS)
def test_message_lists_every_version_1_setting_explicitly(method):
    """A change of defaults in a later release must not affect a job that is already open."""
    message = resolve_config(method=method).to_message()
    assert (message.method, message.target_kind) == (method, "classes")
    setting_names = set(get_setting_names(METHODS[method].settings_type))
    assert set(message.settings) == setting_names - NEWER_DEFAULTS.keys()


def test_newer_settings_are_listed_only_if_they_differ_from_their_fixed_defaults():
    assert resolve_config().settings.to_dict().items() >= NEWER_DEFAULTS.items()
    assert resolve_config(settings=NEWER_DEFAULTS).to_message() == resolve_config().to_message()
    settings = {"model": "linear", "min_features": 50}
    assert resolve_config(settings=settings).to_message().settings.items() >= settings.items()


def test_absent_row_metadata_is_not_encoded():
    message = Open(Y.tolist(), groups=None, sample_weight=None, baseline=None)
    encoded = encode_message(JobConfig.from_message(message).to_message())
    assert msgspec.msgpack.decode(encoded).keys().isdisjoint(ROW_METADATA)


@pytest.mark.parametrize("encode", [encode_message, msgspec.json.encode], ids=["msgpack", "json"])
def test_row_metadata_has_one_canonical_form(encode):
    canonical = resolve_job_config(add_row_metadata(as_target(Y), **ROW_METADATA)).to_message()
    for message in canonical, Open(Y.tolist(), **ROW_METADATA):
        restored = JobConfig.from_message(decode_message(encode(message)))
        assert restored.to_message().compute_config_hash() == canonical.compute_config_hash()
        assert restored.target.groups.tolist() == [row // 4 for row in range(40)]


@pytest.mark.parametrize("name", ROW_METADATA)
@pytest.mark.parametrize("method", [method for method in METHODS if method != "sieve"])
def test_other_methods_reject_row_metadata(method, name):
    with pytest.raises(InputError, match=f"{method} does not support {name}; use sieve"):
        JobConfig.from_message(Open(Y.tolist(), method=method, **{name: ROW_METADATA[name]}))


@pytest.mark.parametrize("name", ROW_METADATA)
def test_row_metadata_counts_towards_the_fixed_values(monkeypatch, name):
    monkeypatch.setattr(limits, "FIXED_VALUES", limits.FIXED_VALUES._replace(maximum=79))
    resolve_config()
    with pytest.raises(LimitError, match=r"^80 values"):
        JobConfig.from_message(Open(Y.tolist(), **{name: ROW_METADATA[name]}))
    declared = Columns(["empty"], Packed("int8", 80, b""))
    with pytest.raises(LimitError, match=r"^80 values"):
        JobConfig.from_message(Open(Y.tolist(), **{name: declared}))


def test_target_must_vary_in_the_rows_of_positive_weight():
    with pytest.raises(InputError, match="target is constant"):
        resolve_job_config(add_row_metadata(as_target(Y), sample_weight=Y))


@pytest.mark.parametrize("method", METHODS)
def test_equivalent_opens_resolve_to_the_same_bytes(method):
    canonical = resolve_config(method=method).to_message()
    minimal = Open(canonical.target, method=method)
    assert encode_message(JobConfig.from_message(minimal).to_message()) == encode_message(canonical)


@pytest.mark.parametrize("encode", [encode_message, msgspec.json.encode], ids=["msgpack", "json"])
@pytest.mark.parametrize(
    "y",
    [Y, np.r_[np.nan, NOISE[1:]], np.column_stack([Y, NOISE > 0])],
    ids=["classes", "number", "labels"],
)
def test_config_round_trips_through_a_message(y, encode):
    config = resolve_config(
        y,
        settings={"alpha": 0.01, "time_ordered": True},
        kept=make_block({"noise": NOISE, "site": ["north", "south"] * 20}),
        budget=Budget(tests=limits.TESTS._replace(maximum=1000)),
        kept_recipes=[{"lag": 1}, {"lag": 2}],
    )
    restored = JobConfig.from_message(decode_message(encode(config.to_message())))
    assert (restored.method, restored.budget) == (config.method, config.budget)
    assert restored.settings.to_dict() == config.settings.to_dict()
    assert restored.target.kind == config.target.kind
    assert restored.kept_recipes == config.kept_recipes
    for actual, expected in (
        (restored.target.columns, config.target.columns),
        (restored.kept, config.kept),
    ):
        assert list(actual.names) == list(expected.names)
        np.testing.assert_array_equal(actual.values, expected.values)
        np.testing.assert_array_equal(actual.categorical, expected.categorical)
    assert encode_message(restored.to_message()) == encode_message(config.to_message())


def test_message_carries_the_window_or_the_expiry():
    window = Window("hour-1", 0.0, 3600.0, 10)
    assert resolve_config().to_message(window).window == window
    assert resolve_config().to_message(expire_after=60.0).expire_after == 60.0
