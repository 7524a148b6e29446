"""The suggestions that error messages append for a misspelled name."""

import pytest

from featurestream.errors import format_suggestions


@pytest.mark.parametrize(
    ("name", "candidates", "expected"),
    [
        pytest.param("presure", ["flow", "pressure"], "'pressure'", id="misspelled"),
        pytest.param("FLOW", ["flow", "pressure"], "'flow'", id="case is ignored"),
        pytest.param("flo", ["floor", "flow"], "'flow' or 'floor'", id="most similar first"),
        pytest.param("flo", ["flow", "flow"], "'flow'", id="no duplicates"),
        pytest.param("x", ["x1", "x2", "x3", "x4"], "'x1' or 'x2' or 'x3'", id="at most three"),
        pytest.param("flow", ["flow\n"], r"'flow\n'", id="control characters are escaped"),
    ],
)
def test_similar_candidates_are_suggested(name, candidates, expected):
    assert format_suggestions(name, candidates) == f"; did you mean {expected}?"


@pytest.mark.parametrize(("name", "candidates"), [("flow", []), ("flow", ["time"]), ("", ["flow"])])
def test_suffix_is_empty_without_a_similar_candidate(name, candidates):
    assert format_suggestions(name, candidates) == ""


def test_candidates_may_be_an_iterator():
    assert format_suggestions("flo", iter(["flow"])) == "; did you mean 'flow'?"
