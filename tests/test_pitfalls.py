"""Common inputs that feature selectors handle incorrectly, and the expected result for each."""

import numpy as np
import pandas as pd
import pytest

from featurestream import OSLGC, ConInd, InputError, Stream
from featurestream.columns import as_table, as_target
from featurestream.job_config import resolve_job_config
from featurestream.jobs.events import build_opened_event
from featurestream.readers import ReadOptions, load
from featurestream.settings import METHODS

ROW_COUNT = 400
# OSLGC ranks a feature within its window. It tests neither significance nor redundancy.
TEST_BASED_METHODS = [name for name in METHODS if name != "oslgc"]
MULTI_LABEL_METHODS = [name for name, spec in METHODS.items() if "labels" in spec.target_kinds]

every_method = pytest.mark.parametrize("method", METHODS)
every_test_based_method = pytest.mark.parametrize("method", TEST_BASED_METHODS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_stream(method, y, keep=None):
    return Stream(resolve_job_config(as_target(y), method, kept=keep and as_table(keep).to_block()))


def run_method(method, y, columns, keep=None):
    """Return each column's last decision, by column name."""
    stream = create_stream(method, y, keep)
    decisions = [*stream.add_columns(columns), *stream.finish()]
    return {decision.feature: decision for decision in decisions}


def get_selected_names(outcomes):
    return [name for name, decision in outcomes.items() if decision.type == "selected"]


def summarize_outcomes(outcomes):
    return [
        (name, decision.type, decision.reason, decision.given)
        for name, decision in outcomes.items()
    ]


def make_noise_columns(rng, column_count=8):
    return {f"noise{index}": rng.normal(size=ROW_COUNT) for index in range(column_count)}


@every_method
def test_column_that_varies_only_by_rounding_error_is_constant(method, rng):
    rounded = np.where(rng.random(ROW_COUNT) < 0.5, 0.1, 0.3 - 0.2)
    columns = {"tenths": np.full(ROW_COUNT, 0.1), "rounded": rounded}
    outcomes = run_method(method, rounded == 0.1, columns)
    actual = [(decision.type, decision.reason) for decision in outcomes.values()]
    assert actual == [("discarded", "constant")] * 2


@every_method
@pytest.mark.parametrize(("scale", "offset"), [(1, 1.7e9), (1e-200, 0), (1e200, 0), (-1, 0)])
def test_decisions_are_invariant_to_offset_scale_and_sign(method, rng, scale, offset):
    signal = rng.normal(size=ROW_COUNT)
    noise = make_noise_columns(rng)
    y = signal + rng.normal(size=ROW_COUNT) > 0
    outcomes = run_method(method, y, {"signal": signal * scale + offset, **noise})
    expected = run_method(method, y, {"signal": signal, **noise})
    assert outcomes["signal"].type == "selected"
    assert summarize_outcomes(outcomes) == summarize_outcomes(expected)


@every_method
def test_indicator_of_middle_class_is_selected(method, rng):
    y = rng.integers(3, size=ROW_COUNT)
    columns = {"indicator": (y == 1) + rng.normal(size=ROW_COUNT) / 2, **make_noise_columns(rng)}
    outcomes = run_method(method, y, columns)
    assert outcomes["indicator"].type == "selected"
    assert run_method(method, np.array(["z", "a", "m"])[y], columns) == outcomes


@every_method
def test_copy_of_target_is_selected_and_flagged_as_leakage(method, rng):
    y = rng.integers(2, size=ROW_COUNT)
    decision = run_method(method, y, {**make_noise_columns(rng), "copy": y * 1.0})["copy"]
    assert (decision.type, decision.looks_like_leakage) == ("selected", True)


@every_test_based_method
@pytest.mark.parametrize("weights", [(1, 1), (1, 3)])
def test_copy_and_sum_of_selected_columns_are_redundant(method, rng, weights):
    a, b = rng.normal(size=(2, ROW_COUNT))
    y = weights[0] * a + weights[1] * b + rng.normal(size=ROW_COUNT) / 2
    outcomes = run_method(method, y, {"a": a, "b": b, "copy": a, "sum": a + b})
    assert sorted(get_selected_names(outcomes)) == ["a", "b"]
    assert (outcomes["copy"].reason, outcomes["copy"].given) == ("redundant", ("a",))
    assert (outcomes["sum"].reason, set(outcomes["sum"].given)) == ("jointly-redundant", {"a", "b"})


@every_method
def test_text_that_is_unique_in_each_row_is_identifier(method, rng):
    columns = {"id": [f"r{row}" for row in range(ROW_COUNT)]}
    decision = run_method(method, rng.integers(2, size=ROW_COUNT), columns)["id"]
    assert (decision.type, decision.reason) == ("discarded", "identifier")


@every_test_based_method
def test_columns_are_ranked_when_p_values_underflow(method, rng):
    X = rng.normal(size=(20_000, 3))
    outcomes = run_method(method, X @ [3, 5, 4] + rng.normal(size=len(X)), X)
    assert all(decision.p_value == 0 for decision in outcomes.values())
    stream = create_stream(method, X @ [3, 5, 4] + rng.normal(size=len(X)))
    stream.add_columns(X)
    stream.finish()
    ranking = stream.summary().evidence
    # Sieve returns its selection ranked, with each p-value conditioned on the preceding features.
    if method != "sieve":
        ranking.sort(key=lambda evidence: evidence.log10_p)
    assert [evidence.feature for evidence in ranking] == ["x1", "x2", "x0"]
    assert len({evidence.log10_p for evidence in ranking}) == 3


def test_noise_with_missing_first_half_is_significant_at_rate_alpha(rng):
    y = rng.random(ROW_COUNT) < np.linspace(0.1, 0.9, ROW_COUNT)
    sensors = 20 + rng.normal(size=(ROW_COUNT, 4000))
    sensors[: ROW_COUNT // 2] = np.nan
    decisions = ConInd(alpha=1e-12).start(y).add_columns(sensors)
    rejection_rate = np.mean([decision.p_value <= 0.05 for decision in decisions])
    assert rejection_rate == pytest.approx(0.05, abs=0.012)


@every_method
def test_noise_with_missing_first_half_does_not_outrank_signal(method, rng):
    y = rng.random(ROW_COUNT) < np.linspace(0, 1, ROW_COUNT) ** 2
    late = np.where(np.arange(ROW_COUNT) < ROW_COUNT // 2, np.nan, 20 + rng.normal(size=ROW_COUNT))
    signal = y + rng.normal(size=ROW_COUNT)
    outcomes = run_method(method, y, {"late": late, "signal": signal, **make_noise_columns(rng, 3)})
    assert (outcomes["late"].type, outcomes["signal"].type) == ("discarded", "selected")


@every_test_based_method
def test_mostly_missing_column_does_not_make_complete_column_redundant(method, rng):
    a, b = rng.normal(size=(2, ROW_COUNT))
    y = 5 * a + b + rng.normal(size=ROW_COUNT)
    columns = {"mostly_missing": np.where(np.arange(ROW_COUNT) < 12, a, np.nan), "b": b}
    assert run_method(method, y, columns)["b"].type == "selected"


@every_method
def test_rows_with_missing_target_are_excluded_and_counted(method, rng):
    X = rng.normal(size=(ROW_COUNT, 8))
    y = rng.choice(["a", "b"], ROW_COUNT).astype(object)
    X[:, 0] += y == "a"
    y[::4] = None
    has_target = pd.notna(y)
    assert run_method(method, y, X) == run_method(method, y[has_target], X[has_target])
    opened = build_opened_event("job", 0, create_stream(method, y))
    assert (opened.rows, opened.rows_without_target) == (300, 100)


@every_method
def test_confounded_columns_are_irrelevant_given_kept_confounder(method, rng):
    machine = rng.integers(8, size=2000)
    y = rng.random(2000) < np.linspace(0.05, 0.8, 8)[machine]
    sensors = 2 * rng.normal(size=(8, 60))[machine] + rng.normal(size=(2000, 60))
    marginal = run_method(method, y, sensors)
    conditional = run_method(method, y, sensors, keep={"machine": machine.astype(str)})
    if method == "oslgc":
        max_conditional_score = max(decision.score for decision in conditional.values())
        assert max_conditional_score < 0.01 < marginal["x0"].score
    else:
        assert get_selected_names(marginal)
        assert min(decision.p_value for decision in conditional.values()) > 0.05 / 60


@every_method
def test_binary_column_and_its_complement_get_same_decisions(method, rng):
    y = rng.random(ROW_COUNT) < 0.3
    mostly_zeros = (y & (rng.random(ROW_COUNT) < 0.5)) * 1.0
    noise = make_noise_columns(rng)
    outcomes = run_method(method, y, {"flag": 1 - mostly_zeros, **noise})
    assert outcomes["flag"].type == "selected"
    assert outcomes == run_method(method, y, {"flag": mostly_zeros, **noise})


@pytest.mark.parametrize("method", MULTI_LABEL_METHODS)
def test_all_zero_label_is_ignored(method, rng):
    X = rng.normal(size=(ROW_COUNT, 20))
    labels = X[:, :4] + X[:, 1:5] > 0
    expected = run_method(method, labels, X)
    assert run_method(method, np.c_[labels, np.zeros(ROW_COUNT)], X) == expected


@every_method
def test_constant_target_is_rejected(method):
    with pytest.raises(InputError, match="target is constant"):
        create_stream(method, np.ones(ROW_COUNT))


@every_test_based_method
def test_too_few_rows_error_states_minimum_row_count(method):
    with pytest.raises(InputError, match=r"at least \d+ rows"):
        create_stream(method, [0, 1, 0])


@every_method
def test_declared_category_named_none_is_not_missing(method, tmp_path):
    rows = ["None,yes", "NA,no", "some,no", "?,yes"] * 30
    header = "@relation r\n@attribute kind {None,NA,some}\n@attribute y {yes,no}\n@data\n"
    (tmp_path / "kinds.arff").write_text(header + "\n".join(rows))
    dataset = load(str(tmp_path / "kinds.arff"), ReadOptions(targets=("y",)))
    assert np.isnan(dataset.features.to_block().values).sum() == 30
    assert get_selected_names(run_method(method, dataset.target, dataset.features)) == ["kind"]


def test_unsupported_target_kind_error_lists_supporting_methods(rng):
    with pytest.raises(InputError, match=r"3 labels; use one of: sieve, oslgc"):
        ConInd().start(rng.integers(2, size=(ROW_COUNT, 3)))
    with pytest.raises(InputError, match=r"a number; use one of: sieve, conind"):
        OSLGC().start(rng.normal(size=ROW_COUNT))
