"""Select by LightGBM's gain importance and recursive elimination, on one thread."""

import math
from typing import NamedTuple

import lightgbm
import numpy as np

BASE_PARAMETERS = {"num_threads": 1, "force_col_wise": True, "lambda_l2": 1, "verbose": -1}
RANKING_PARAMETERS = {"num_leaves": 15, "max_bin": 63}
ELIMINATION_PARAMETERS = {
    "num_leaves": 12,
    "max_bin": 63,
    "learning_rate": 0.2,
    "early_stopping_round": 4,
}
TREE_COUNT = 60
CANDIDATE_COUNT = 50
FOLD_COUNT = 3
DROP_FRACTION = 0.25
# Elimination stops after this many steps whose loss exceeds MAX_LOSS_RATIO times the minimum.
MAX_FAILED_STEP_COUNT = 2
MAX_LOSS_RATIO = 1.05


class Samples(NamedTuple):
    """Features and a target. `y` holds class indices, or numbers if `class_count` is 0."""

    X: np.ndarray
    y: np.ndarray
    is_categorical: np.ndarray
    class_count: int

    def select_rows(self, rows):
        return self._replace(X=self.X[rows], y=self.y[rows])

    def select_columns(self, columns):
        return self._replace(X=self.X[:, columns], is_categorical=self.is_categorical[columns])


def build_dataset(samples, parameters):
    """Return a LightGBM dataset whose `params` add the target's objective to `parameters`."""
    if samples.class_count > 2:
        objective = {"objective": "multiclass", "num_class": samples.class_count}
    else:
        objective = {"objective": "binary" if samples.class_count else "regression"}
    return lightgbm.Dataset(
        samples.X,
        samples.y,
        categorical_feature=np.flatnonzero(samples.is_categorical).tolist(),
        params=BASE_PARAMETERS | objective | parameters,
    )


def train_model(samples, parameters=RANKING_PARAMETERS, tree_count=TREE_COUNT):
    dataset = build_dataset(samples, parameters)
    return lightgbm.train(dataset.params, dataset, tree_count)


def compute_loss(model, samples):
    """Return the sum of the squared errors, or of the log losses if the target has classes."""
    predicted = model.predict(samples.X, num_threads=1)
    if not samples.class_count:
        return np.square(predicted - samples.y).sum()
    if samples.class_count == 2:
        predicted = np.column_stack([1 - predicted, predicted])
    return -np.log(predicted[np.arange(len(predicted)), samples.y].clip(1e-15)).sum()


def cross_validate(samples, folds, rng):
    """Return the out-of-fold loss, and its increase when each column is permuted."""
    dataset = build_dataset(samples, ELIMINATION_PARAMETERS)  # The folds share its bins.
    total_loss = 0.0
    importances = np.zeros(samples.X.shape[1])
    for fold in range(FOLD_COUNT):
        train, validation = (
            dataset.subset(np.flatnonzero(mask)) for mask in (folds != fold, folds == fold)
        )
        model = lightgbm.train(dataset.params, train, TREE_COUNT, valid_sets=[validation])
        held_out = samples.select_rows(folds == fold)
        loss = compute_loss(model, held_out)
        total_loss += loss
        for column in np.flatnonzero(model.feature_importance()):  # The others have no split.
            values = held_out.X[:, column].copy()
            held_out.X[:, column] = rng.permutation(values)
            importances[column] += compute_loss(model, held_out) - loss
            held_out.X[:, column] = values
    return total_loss, importances


def select_by_elimination(samples):
    """Return the column indices of the elimination step with the least out-of-fold loss."""
    rng = np.random.default_rng(0)
    folds = rng.permutation(len(samples.y)) % FOLD_COUNT
    gains = train_model(samples).feature_importance("gain")
    columns = np.argsort(-gains, kind="stable")[: min(CANDIDATE_COUNT, np.count_nonzero(gains))]
    best_columns, min_loss = columns, math.inf
    failed_step_count = 0
    while len(columns) and failed_step_count < MAX_FAILED_STEP_COUNT:
        loss, importances = cross_validate(samples.select_columns(columns), folds, rng)
        if loss <= min_loss:
            best_columns, min_loss = columns, loss
        failed_step_count = failed_step_count + 1 if loss > MAX_LOSS_RATIO * min_loss else 0
        drop_count = max(1, int(DROP_FRACTION * len(columns)))
        columns = columns[np.argsort(-importances, kind="stable")[:-drop_count]]
    return best_columns
