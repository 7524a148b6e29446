"""The streaming baselines, with explicit tests. Each returns the selected columns' indices."""

from itertools import combinations

import numpy as np

from tests.oracles.independence import compute_fisher_z_p, compute_residual


def run_osfs(X, y, is_fast=False, alpha=0.05):
    candidate_set = []

    def is_redundant(column):
        others = [member for member in candidate_set if member != column]
        return any(
            compute_fisher_z_p(X[:, column], y, X.T[list(subset)]) > alpha
            for size in (1, 2, 3)
            for subset in combinations(others, size)
        )

    for candidate in range(X.shape[1]):
        if compute_fisher_z_p(X[:, candidate], y) > alpha or (is_fast and is_redundant(candidate)):
            continue
        candidate_set.append(candidate)
        for member in list(candidate_set):
            if is_redundant(member):
                candidate_set.remove(member)
    return candidate_set


def run_saola(X, y, alpha=0.05):
    correlations = np.abs(np.corrcoef(X.T, y))
    relevance = correlations[:, -1]
    candidate_set = []
    for candidate in range(X.shape[1]):
        if compute_fisher_z_p(X[:, candidate], y) > alpha:
            continue
        for member in list(candidate_set):
            if compute_fisher_z_p(X[:, candidate], X[:, member]) > alpha:
                continue
            correlation = correlations[member, candidate]
            if relevance[member] >= relevance[candidate] and correlation > relevance[candidate]:
                break
            if relevance[candidate] > relevance[member] and correlation > relevance[member]:
                candidate_set.remove(member)
        else:
            candidate_set.append(candidate)
    return candidate_set


def run_alpha_investing(X, y):
    wealth = 0.75
    error = np.square(y - y.mean()).sum()
    candidate_set = []
    for candidate in range(X.shape[1]):
        alpha = wealth / (2 * (candidate + 2))
        new_error = np.square(compute_residual(y, X.T[[*candidate_set, candidate]])).sum()
        if np.exp((new_error - error) / (2 * error / len(y))) < alpha:
            candidate_set.append(candidate)
            wealth += 0.5
            error = new_error
        wealth -= alpha
    return candidate_set
