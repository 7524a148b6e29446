"""Sieve on ill-conditioned tables with extreme settings, which stress its buffer capacities."""

import copy
import math

import numpy as np
import pytest

from featurestream import Stream
from featurestream.columns import Block, as_target
from featurestream.job_config import resolve_job_config


def bin_by_rank(values, level_count):
    return values.argsort().argsort() * level_count // len(values)


def make_edge_case_block(rng, factors):
    columns, row_count = [], factors.shape[1]
    for _ in range(rng.choice([3, 20, 120])):
        values = rng.choice(factors) * rng.integers(2)
        values += rng.normal(size=row_count) * rng.choice([1e-7, 0.05, 1])
        existing = columns or [(values, False)]
        first, second = (existing[index] for index in rng.integers(len(existing), size=2))
        variants = [
            (values, False),
            (np.exp(2 * values), False),
            (values * (rng.random(row_count) < 0.05), False),
            (bin_by_rank(values, rng.choice([2, 5, 9, 30])), True),
            first,
            (first[0] + second[0], False),
        ]
        values, is_categorical = variants[rng.integers(len(variants))]
        is_missing = rng.random(row_count) < rng.choice([0, 0, 0, 0.05, 0.9])
        columns.append((np.where(is_missing, np.nan, values), is_categorical))
    values, categorical = map(np.array, zip(*columns, strict=True))
    return Block([f"c{index}" for index in range(len(columns))], values, categorical)


def make_edge_case_stream(rng, factors):
    score = factors.sum(axis=0) + 2 * factors[0] * factors[1] + 2 * abs(factors[2])
    score += rng.normal(size=len(score)) * rng.choice([0, 0.5])
    targets = {
        "number": score,
        "classes": bin_by_rank(score, rng.choice([2, 12])),
        "labels": (rng.normal(size=(rng.choice([2, 70]), len(factors))) @ factors > 0).T,
    }
    settings = {
        "max_features": int(rng.choice([1, 5, 50])),
        "reserve": int(rng.choice([2, 16])),
        "alpha": float(rng.choice([0.05, 0.99])),
        "time_ordered": rng.random() < 0.2,
        "min_features": int(rng.random() < 0.2),
    }
    kept = Block(["kept"], factors[:1], np.array([False])) if rng.random() < 0.25 else None
    kind = str(rng.choice(list(targets)))
    if kind != "labels" and rng.random() < 0.3:  # Each of 70 labels would be too slow to boost.
        settings["model"] = "boosted"
    return Stream(resolve_job_config(as_target(targets[kind], kind), "sieve", settings, kept))


@pytest.mark.parametrize("seed", range(40))
def test_selection_respects_max_features_and_resumes_exactly(seed, minimize_buffer):
    if seed % 2:
        minimize_buffer()
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(5, rng.choice([14, 70, 600])))
    block, uninterrupted = make_edge_case_block(rng, factors), make_edge_case_stream(rng, factors)
    resumed, decisions = copy.copy(uninterrupted), []
    for start in range(0, len(block), 17):
        decisions += resumed.add_blocks([block[start : start + 17]])
        resumed = copy.copy(resumed)
    assert [*decisions, *resumed.finish()] == [
        *uninterrupted.add_blocks([block]),
        *uninterrupted.finish(),
    ]
    evidence = uninterrupted.summary().evidence[len(uninterrupted.config.kept) :]
    assert len(evidence) <= uninterrupted.config.settings.max_features
    assert all(decision.gain >= 0 and math.isfinite(decision.log10_p) for decision in evidence)
    assert sum(decision.gain for decision in evidence) <= 1 + 1e-5
