import bz2
import io

import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

from featurestream.errors import InputError
from tests.readers.example_table import X, Y, assert_matches_example


@pytest.mark.parametrize("name", ["t", "t.svm", "t.txt", "t.train", "t.bz2"])
@pytest.mark.parametrize("first_index", [0, 1])
def test_sparsity_and_indices_are_preserved(load_content, name, first_index):
    file = io.BytesIO()
    dump_svmlight_file(X, Y, file, zero_based=not first_index, comment="synthetic", query_id=Y)
    dataset = load_content((bz2.compress if name == "t.bz2" else bytes)(file.getvalue()), name=name)
    assert_matches_example(dataset)
    assert scipy.sparse.issparse(dataset.features.matrix)
    assert [*dataset.features.names] == [f"x{first_index + index}" for index in range(5)]


def test_multilabel_rows_are_parsed(load_content):
    target = load_content("0,2 1:1\n 2:1\n2 1:3 2:4\n", name="t").target
    assert (target.kind, target.columns.names) == ("labels", ["0", "2"])
    assert target.columns.values.tolist() == [[1, 0, 0], [1, 0, 1]]


def test_error_reports_line_number(load_content):
    with pytest.raises(InputError, match="line 3: "):
        load_content("1 1:1\n0 2:1\n1 1:oops\n", name="t.svm")


def test_times_of_day_are_not_detected_as_svmlight(load_content):
    content = "1 14:30\n0 15:45\n"
    assert load_content(content, "x0", name="t.txt").features.to_block().values.tolist() == [
        [52200, 56700]
    ]
    assert load_content(content, name="t.txt", format="svmlight").features.names[-1] == "x15"
