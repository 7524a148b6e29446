"""Checks for a Sieve run that an earlier algorithm began, whose decisions cannot be reproduced."""

import re


def assert_valid_continuation(decisions, summary, column_names, strong_names):
    """Check a finished run. `decisions` has those from before the upgrade too."""
    assert [decision.seq for decision in decisions] == list(range(len(decisions)))
    histories = dict.fromkeys(column_names, "")
    for decision in decisions:
        histories[decision.feature] += decision.type[0]
    for name, history in histories.items():
        # An evicted column returns to the candidate buffer, and is later selected or discarded.
        assert re.fullmatch("(se)*[sd]", history), (name, history)
    assert set(summary.selected) == {name for name in histories if histories[name].endswith("s")}
    assert (summary.seen, summary.waiting) == (len(histories), [])
    assert strong_names <= set(summary.selected)
