"""Measure how well ConInd and Sieve recover the structure of two Bayesian networks."""

import numpy as np
import pandas as pd

from benchmarks.public_sets import get_data_directory
from benchmarks.reporting import print_header, print_row
from featurestream import ConInd, Sieve


def read_network(data_directory, name):
    """Return the samples, and an adjacency matrix that is true at `[parent, child]`."""
    directory = data_directory / "networks"
    if name == "alarm":
        samples = np.loadtxt(directory / "alarm.txt")
    else:
        samples = np.loadtxt(directory / "child.csv", delimiter=",", skiprows=1)
    return samples, np.loadtxt(directory / f"{name}_graph.txt") > 0


def find_parents_and_children(graph):
    return graph | graph.T


def find_markov_blankets(graph):
    spouses = (graph @ graph.T) & ~np.eye(len(graph), dtype=bool)
    return find_parents_and_children(graph) | spouses


def to_categorical(X):
    return pd.DataFrame(X).astype("category")


def compute_mean_f1(selector, samples, neighbors, convert_features=np.asarray):
    """Use each node as the target, and score the selection against its row of `neighbors`."""
    scores = []
    for node, is_neighbor in enumerate(neighbors):
        others = np.delete(np.arange(len(neighbors)), node)
        X = convert_features(samples[:, others])
        selected = selector.fit(X, samples[:, node]).get_support()
        expected = is_neighbor[others]
        scores.append(2 * (selected & expected).sum() / (selected.sum() + expected.sum()))
    return float(np.mean(scores))


def main():
    print_header("F1", "ConInd with G², parents and children", "Minimal Sieve, Markov blankets")
    for name in "alarm", "child":
        samples, graph = read_network(get_data_directory(), name)
        conind_f1 = compute_mean_f1(ConInd(test="g2"), samples, find_parents_and_children(graph))
        blankets = find_markov_blankets(graph)
        sieve_f1 = compute_mean_f1(Sieve(minimal=True), samples, blankets, to_categorical)
        print_row(name, f"{conind_f1:.3f}", f"{sieve_f1:.3f}")


if __name__ == "__main__":
    main()
