"""ConInd, with one explicit test for each conditioning set."""

from itertools import combinations


def run_conind(X, y, compute_p, alpha=0.05, max_given=3):
    """Return the decisions in order, as (decision type, column, conditioning set)."""
    decisions, candidate_set = [], []

    def drop_if_separated(decision_type, column, subsets):
        for subset in subsets:
            if compute_p(X[:, column], y, [X[:, member] for member in subset]) > alpha:
                decisions.append((decision_type, column, subset))
                if column in candidate_set:
                    candidate_set.remove(column)
                return True
        return False

    def iter_larger_subsets(column):
        others = [member for member in candidate_set if member != column]
        return (subset for size in range(2, max_given + 1) for subset in combinations(others, size))

    for candidate in range(X.shape[1]):
        if drop_if_separated("discarded", candidate, [(), *combinations(candidate_set, 1)]):
            continue
        candidate_set.append(candidate)
        for member in candidate_set[:-1]:
            drop_if_separated("evicted", member, [(candidate,)])
        for member in candidate_set[:-1]:
            subsets = [subset for subset in iter_larger_subsets(member) if candidate in subset]
            drop_if_separated("evicted", member, subsets)
        if not drop_if_separated("discarded", candidate, iter_larger_subsets(candidate)):
            decisions.append(("selected", candidate, ()))
    return decisions
