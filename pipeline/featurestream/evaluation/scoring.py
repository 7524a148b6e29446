"""Metrics, their confidence intervals, and the stability of selections.

Each ``score_*`` function takes ``weights`` of shape (weighting, test row), so that a whole
bootstrap is one matrix product. It returns shape (metric, weighting), in the order of ``METRICS``,
with NaN where a metric is undefined.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from featurestream.columns import Floats, TargetKind
from featurestream.evaluation.results import Estimate, Metric
from featurestream.evaluation.splits import Fold

type Booleans = NDArray[np.bool_]

RESAMPLE_COUNT = 500
TAIL_PROBABILITY = 0.025
METRICS: dict[TargetKind, list[Metric]] = {
    "classes": [
        Metric("accuracy", "accuracy"),
        Metric("balanced_accuracy", "balanced accuracy"),
        Metric("auc", "AUC"),
    ],
    "number": [Metric("r2", "R²")],
    "labels": [
        Metric("average_precision", "average precision"),
        Metric("hamming_loss", "Hamming loss", higher_is_better=False),
        Metric("one_error", "one-error", higher_is_better=False),
        Metric("macro_f1", "macro-F1"),
    ],
}


def score_classes(
    y_true: Booleans, is_correct: Booleans, y_score: Floats, weights: Floats
) -> Floats:
    """Score one-hot ``y_true``. Macro averages skip the classes that have no test row."""
    recalls = _compute_ratio(weights @ (y_true & is_correct[:, np.newaxis]), weights @ y_true)
    aucs = [_compute_auc(*columns, weights) for columns in zip(y_true.T, y_score.T, strict=True)]
    accuracy = _compute_mean(is_correct, weights)
    return np.array([accuracy, _compute_nanmean(recalls, 1), _compute_nanmean(np.array(aucs), 0)])


def score_regression(y_true: Floats, y_pred: Floats, weights: Floats) -> Floats:
    shifted = y_true - y_true[0]  # Avoids cancellation in the variance.
    variance = _compute_mean(shifted**2, weights) - _compute_mean(shifted, weights) ** 2
    return np.array([1 - _compute_ratio(_compute_mean((y_true - y_pred) ** 2, weights), variance)])


def score_labels(y_true: Booleans, probabilities: Floats, weights: Floats) -> Floats:
    """Score multi-label predictions. As in the OSLGC paper, ranking metrics skip unlabeled rows."""
    y_pred = probabilities > 0.5
    labeled_weights = weights * y_true.any(axis=1)
    ranks = stats.rankdata(-probabilities, "max", axis=1)
    true_ranks = stats.rankdata(np.where(y_true, -probabilities, np.inf), "max", axis=1)
    precisions = (y_true * true_ranks / ranks).sum(axis=1) / np.maximum(y_true.sum(axis=1), 1)
    is_top_label_wrong = ~y_true[np.arange(len(y_true)), probabilities.argmax(axis=1)]
    f1 = _compute_ratio(2 * weights @ (y_true & y_pred), weights @ y_true + weights @ y_pred)
    average_precision = _compute_mean(precisions, labeled_weights)
    hamming_loss = _compute_mean((y_true != y_pred).mean(axis=1), weights)
    one_error = _compute_mean(is_top_label_wrong, labeled_weights)
    return np.array([average_precision, hamming_loss, one_error, np.nan_to_num(f1).mean(axis=1)])


def _compute_auc(is_positive: Booleans, y_score: Floats, weights: Floats) -> Floats:
    """Return the probability that a positive row outscores a negative one. A tie counts half."""
    negatives = np.flatnonzero(~is_positive)
    negatives = negatives[np.argsort(y_score[negatives])]
    cumulative_weights = np.pad(weights[:, negatives].cumsum(axis=1), ((0, 0), (1, 0)))
    below, below_or_equal = (
        cumulative_weights[:, y_score[negatives].searchsorted(y_score[is_positive], side)]
        for side in ("left", "right")
    )
    positive_weights = weights[:, is_positive]
    concordant_weight = (positive_weights * (below + below_or_equal)).sum(axis=1) / 2
    total_weight = positive_weights.sum(axis=1) * cumulative_weights[:, -1]
    return _compute_ratio(concordant_weight, total_weight)


def _compute_mean(values: Floats | Booleans, weights: Floats) -> Floats:
    return _compute_ratio(weights @ values, weights.sum(axis=1))


def _compute_nanmean(values: Floats, axis: int) -> Floats:
    """Return ``np.nanmean``, without its warning about all-NaN slices."""
    return _compute_ratio(np.nansum(values, axis), np.isfinite(values).sum(axis))


def _compute_ratio(numerator: Floats, denominator: Floats) -> Floats:
    return numerator / np.where(denominator > 0, denominator, np.nan)


class IntervalEstimator:
    """95% confidence intervals: a t interval over the folds, or a bootstrap for a single split."""

    def __init__(self, folds: Sequence[Fold]) -> None:
        self._resample_count = RESAMPLE_COUNT if len(folds) == 1 else 0
        test_row_count = sum(len(fold.test) for fold in folds)
        self._test_train_ratio = test_row_count / sum(len(fold.train) for fold in folds)

    def draw_weights(self, row_count: int, rng: np.random.Generator) -> Floats:
        """Return the test rows' weightings: all ones, followed by the bootstrap resamples."""
        probabilities = np.full(row_count, 1 / row_count)
        resamples = rng.multinomial(row_count, probabilities, self._resample_count)
        return np.vstack([np.ones(row_count), resamples])

    def estimate_mean(self, scores: Floats) -> Estimate | None:
        """Summarize ``scores`` of shape (fold, weighting). Return None if no fold has a score."""
        fold_scores = scores[np.isfinite(scores[:, 0]), 0]
        resampled_scores = scores[0, 1:][np.isfinite(scores[0, 1:])]
        fold_count = len(fold_scores)
        if not fold_count:
            return None
        mean = float(fold_scores.mean())
        if len(resampled_scores):
            bounds = np.quantile(resampled_scores, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY])
            return Estimate(mean, *bounds.tolist())
        if fold_count == 1:
            return Estimate(mean)
        # Nadeau and Bengio's correction: overlapping training sets make the scores correlated.
        variance = fold_scores.var(ddof=1) * (1 / fold_count + self._test_train_ratio)
        margin = float(stats.t.isf(TAIL_PROBABILITY, fold_count - 1) * np.sqrt(variance))
        return Estimate(mean, mean - margin, mean + margin)

    def describe_method(self) -> str:
        source = (
            f"{RESAMPLE_COUNT} bootstrap resamples of the test rows, with the training rows fixed"
            if self._resample_count
            else "the folds, with Nadeau and Bengio's correction for overlapping training sets"
        )
        return (
            f"The 95% confidence intervals (CI) are estimated from {source}. "
            "Differences are paired, and are not corrected for multiple comparisons."
        )


def compute_stability(selections: Sequence[Sequence[int]], column_count: int) -> float | None:
    """Return the stability index of Nogueira, Sechidis and Brown (JMLR 18, 2018)."""
    selection_count = len(selections)
    if selection_count < 2:
        return None
    frequencies = np.array([*Counter(chain(*selections)).values()]) / selection_count
    variance = (frequencies * (1 - frequencies)).sum() * selection_count / (selection_count - 1)
    if not variance:
        return 1.0
    mean_size = frequencies.sum()
    return float(1 - variance / (mean_size * (1 - mean_size / column_count)))
