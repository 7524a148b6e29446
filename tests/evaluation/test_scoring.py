import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from featurestream.evaluation import scoring
from featurestream.evaluation.scoring import IntervalEstimator, compute_stability
from featurestream.evaluation.splits import Fold

ROW_COUNT = 80


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def weights(rng):
    return rng.integers(0, 3, ROW_COUNT)


def test_classification_metrics_match_scikit_learn(rng, weights):
    y, y_pred = rng.integers(0, 3, (2, ROW_COUNT))
    y_true = np.equal.outer(y, range(3))
    y_score = rng.random((ROW_COUNT, 3)).round(1)
    scores = scoring.score_classes(y_true, y == y_pred, y_score, weights[np.newaxis] * 1.0)
    assert scores[:, 0] == pytest.approx(
        [
            metrics.accuracy_score(y, y_pred, sample_weight=weights),
            metrics.balanced_accuracy_score(y, y_pred, sample_weight=weights),
            metrics.roc_auc_score(y_true, y_score, sample_weight=weights),
        ]
    )


def test_r2_matches_scikit_learn(rng, weights):
    y_true, y_pred = rng.normal(1e6, 1, (2, ROW_COUNT))
    scores = scoring.score_regression(y_true, y_pred, weights[np.newaxis] * 1.0)
    assert scores[0, 0] == pytest.approx(metrics.r2_score(y_true, y_pred, sample_weight=weights))


def test_multilabel_metrics_match_scikit_learn(rng, weights):
    y_true = rng.random((ROW_COUNT, 5)) < 0.3
    y_score = rng.random((ROW_COUNT, 5)).round(1)
    scores = scoring.score_labels(y_true, y_score, weights[np.newaxis] * 1.0)
    y_true = y_true.repeat(weights, axis=0)
    y_score = y_score.repeat(weights, axis=0)
    has_label = y_true.any(axis=1)
    labeled_rows = zip(y_true[has_label], y_score[has_label], strict=True)
    assert scores[:, 0] == pytest.approx(
        [
            metrics.label_ranking_average_precision_score(y_true[has_label], y_score[has_label]),
            metrics.hamming_loss(y_true, y_score > 0.5),
            np.mean([not labels[row_scores.argmax()] for labels, row_scores in labeled_rows]),
            metrics.f1_score(y_true, y_score > 0.5, average="macro"),
        ]
    )


def test_interval_over_folds_has_nadeau_bengio_correction(rng):
    scores = rng.random(10)
    folds = [Fold(np.arange(90), np.arange(10))] * 10
    estimate = IntervalEstimator(folds).estimate_mean(scores[:, np.newaxis])
    standard_error = scores.std(ddof=1) * np.sqrt(1 / 10 + 1 / 9)
    expected = stats.t.interval(0.95, 9, scores.mean(), standard_error)
    assert (estimate.low, estimate.high) == pytest.approx(expected)


def test_bootstrap_of_single_split_approximates_binomial_interval(rng):
    is_correct = np.arange(400) < 200
    estimator = IntervalEstimator([Fold(np.arange(400), np.arange(400))])
    accuracies = estimator.draw_weights(400, rng) @ is_correct / 400
    estimate = estimator.estimate_mean(accuracies[np.newaxis])
    expected = (0.451, 0.5, 0.549)
    assert (estimate.low, estimate.mean, estimate.high) == pytest.approx(expected, abs=0.012)


def test_stability_is_one_for_identical_and_zero_for_random_selections(rng):
    assert compute_stability([[1, 2], [2, 1]], 10) == compute_stability([[], []], 10) == 1
    assert compute_stability([[0], [1]], 2) == -1
    selections = [rng.choice(50, 10, replace=False).tolist() for _ in range(200)]
    assert compute_stability(selections, 50) == pytest.approx(0, abs=0.01)
