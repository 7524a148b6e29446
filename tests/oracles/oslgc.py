"""A reference implementation of OSLGC, with one ``bincount`` per mutual information."""

from functools import cache
from itertools import combinations

import numpy as np

# Values that differ by at most this much compare as equal.
TOLERANCE = 1e-12


def encode_jointly(*columns):
    return np.unique(columns, axis=1, return_inverse=True)[1].ravel()


def compute_mutual_information(x, y):
    shape = x.max() + 1, y.max() + 1
    joint = np.bincount(x * shape[1] + y, minlength=shape[0] * shape[1]).reshape(shape) / len(x)
    independent = np.outer(joint.sum(axis=1), joint.sum(axis=0))
    bits = (joint[joint > 0] * np.log2(joint[joint > 0] / independent[joint > 0])).sum()
    return bits if bits > TOLERANCE else 0.0


def split_at_median(values):
    is_above = values > np.median(values)
    return (is_above if is_above.any() else values >= np.median(values)).astype(int)


def find_components(nodes, edges):
    components = [{node} for node in nodes]
    for _, *ends in edges:
        merged = set().union(*(nodes for nodes in components if nodes.intersection(ends)))
        components = [nodes for nodes in components if not nodes & merged] + [merged]
    return sorted(map(sorted, components))


def find_label_groups(Y, grouping="minimum-tree"):
    """Group the non-constant labels, using Kruskal's algorithm for the spanning tree."""
    labels = [label for label in range(Y.shape[1]) if np.ptp(Y[:, label])]
    if grouping == "none" or len(labels) == 1:
        return find_components(labels, [])
    edges = [
        (compute_mutual_information(Y[:, a], Y[:, b]), a, b) for a, b in combinations(labels, 2)
    ]
    tree, roots = [], {label: label for label in labels}
    for weight, a, b in sorted(edges, reverse=grouping == "maximum-tree"):
        if weight > 0 and roots[a] != roots[b]:
            tree.append((weight, a, b))
            roots |= {label: roots[a] for label in labels if roots[label] == roots[b]}
    threshold = sum(weight for weight, _, _ in tree) / (len(labels) - 1)
    return find_components(labels, [edge for edge in tree if edge[0] >= threshold - TOLERANCE])


def run_oslgc(X, Y, window=15, grouping="minimum-tree", retain_weak=True):
    """Return the decisions in order, as (type, column index, reason)."""
    features = [split_at_median(column) for column in X.T]
    groups = [encode_jointly(*Y.T[group]) for group in find_label_groups(Y, grouping)]
    entropies = np.array([compute_mutual_information(group, group) for group in groups])
    weights = entropies / entropies.sum()
    information = np.array([[compute_mutual_information(f, g) for g in groups] for f in features])
    relevance = information @ weights
    decisions, selected, pending = [], [], []

    @cache
    def compute_interaction(feature, partner):
        pair = 2 * features[feature] + features[partner]
        joint = np.array([compute_mutual_information(pair, group) for group in groups])
        sums = information[feature] + information[partner]
        interaction_weights = np.divide(joint, sums, out=np.ones(len(groups)), where=sums > 0)
        return (interaction_weights * information[feature]) @ weights

    def record_decision(decision_type, feature, reason):
        decisions.append((decision_type, feature, reason))
        pending.remove(feature)
        if decision_type == "selected":
            selected.append(feature)

    def run_round(retain_weak):
        mean, deviation = relevance[pending].mean(), relevance[pending].std()
        for feature in list(pending):
            if relevance[feature] >= mean + deviation - TOLERANCE and relevance[feature] > 0:
                record_decision("selected", feature, "strongly-relevant")
            elif relevance[feature] <= mean - deviation + TOLERANCE:
                record_decision("discarded", feature, "irrelevant")
        for feature in list(pending):
            terms = [compute_interaction(feature, partner) for partner in selected]
            if selected and np.mean(terms) > relevance[selected].mean() + TOLERANCE:
                record_decision("selected", feature, "interaction")
            elif not retain_weak:
                record_decision("discarded", feature, "weakly-relevant")

    for feature in range(len(features)):
        pending.append(feature)
        if len(pending) == window:
            run_round(retain_weak)
        if len(pending) == window:
            record_decision("discarded", pending[0], "weakly-relevant")
    if pending:
        run_round(retain_weak=False)
    return decisions
