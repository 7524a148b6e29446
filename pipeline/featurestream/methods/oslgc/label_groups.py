"""Label grouping by mutual information (the paper's section 4.1)."""

from typing import NamedTuple

import numpy as np

from featurestream.settings import Grouping
from featurestream.stats.information import compute_pairwise_information
from featurestream.stats.kernel import Integers

# Two labels with at most this mutual information, in bits, have no edge.
_MIN_EDGE_WEIGHT = 1e-8
# Keeps rounding error from cutting an edge whose weight equals the threshold.
_TIE_TOLERANCE = 1e-12


class TreeEdge(NamedTuple):
    first: int
    second: int
    weight: float
    is_cut: bool


class LabelTree(NamedTuple):
    edges: list[TreeEdge]
    threshold: float | None  # The paper's δ, or None if the labels are not grouped.
    groups: list[list[int]]


def build_label_tree(labels: Integers, grouping: Grouping) -> LabelTree:
    """Build a spanning tree and cut its edges below δ. Each component is a label group."""
    label_indices = range(len(labels))
    if grouping == "none" or len(labels) < 2:
        return LabelTree([], None, [[label] for label in label_indices])
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import.

    # Kruskal's algorithm. Of equal weights, the edge with the lower label indices comes first.
    weights = compute_pairwise_information(labels)
    pairs = np.argwhere(np.triu(weights, 1) > _MIN_EDGE_WEIGHT)
    order = np.argsort(weights[*pairs.T] * (1 if grouping == "minimum-tree" else -1), kind="stable")
    forest = DisjointSet(label_indices)
    tree = [(a, b) for a, b in pairs[order].tolist() if forest.n_subsets > 1 and forest.merge(a, b)]

    threshold = float(sum(weights[edge] for edge in tree) / (len(labels) - 1))  # Equation 7.
    is_cut = weights < threshold - _TIE_TOLERANCE
    edges = [TreeEdge(*edge, float(weights[edge]), bool(is_cut[edge])) for edge in tree]
    components = DisjointSet(label_indices)
    for edge in edges:
        if not edge.is_cut:
            components.merge(edge.first, edge.second)
    return LabelTree(edges, threshold, sorted(map(sorted, components.subsets())))
