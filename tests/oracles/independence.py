"""Textbook independence tests of x against y, given the columns in ``conditioning_set``."""

import numpy as np
from scipy import stats


def compute_residual(values, conditioning_set):
    design = np.column_stack([np.ones(len(values)), *conditioning_set])
    return values - design @ np.linalg.lstsq(design, values)[0]


def compute_fisher_z(x, y, conditioning_set=()):
    x_residual = compute_residual(x, conditioning_set)
    y_residual = compute_residual(y, conditioning_set)
    if x_residual.var() < 1e-12 * x.var() or y_residual.var() < 1e-12 * y.var():
        return 0.0
    partial_correlation = np.corrcoef(x_residual, y_residual)[0, 1]
    return np.sqrt(len(x) - len(conditioning_set) - 3) * abs(np.arctanh(partial_correlation))


def compute_fisher_z_p(x, y, conditioning_set=()):
    return 2 * stats.norm.sf(compute_fisher_z(x, y, conditioning_set))


def compute_g_squared(x, y, conditioning_set=()):
    """Return G² and its degrees of freedom, over the nonempty rows and columns of each stratum."""
    keys = [np.zeros(len(x)), *conditioning_set]
    strata = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
    statistic = df = 0
    for stratum in np.unique(strata):
        table = stats.contingency.crosstab(x[strata == stratum], y[strata == stratum]).count
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
        statistic += 2 * (table * np.log(np.maximum(table, 1) / expected)).sum()
        df += (table.shape[0] - 1) * (table.shape[1] - 1)
    return statistic, df


def compute_g_squared_p(x, y, conditioning_set=()):
    """Return the p-value, or 0 if a conditional test has too few rows to show independence."""
    statistic, df = compute_g_squared(x, y, conditioning_set)
    if len(conditioning_set) and len(x) < 5 * df:
        return 0.0
    return stats.chi2.sf(statistic, df) if df else 1.0
