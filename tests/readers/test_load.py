import subprocess
import sys

import pytest

from featurestream.errors import InputError
from featurestream.readers import load


def test_missing_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv: no such file"):
        load(str(tmp_path / "absent.csv"))


def test_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="is a directory"):
        load(str(tmp_path))


@pytest.mark.parametrize("name", ["t.csv", "t.mat", "t.arff"])
def test_empty_file_is_rejected(load_content, name):
    with pytest.raises(InputError, match=f"{name}: the file is empty"):
        load_content("", name=name)


def test_unknown_format_error_lists_suffixes(load_content):
    with pytest.raises(InputError, match=r"unknown format.*\.csv"):
        load_content("a", name="table.pickle")


def test_suffix_is_case_insensitive(load_content):
    assert load_content("a,y\n1,0\n2,1\n", "y", name="TABLE.CSV").features.row_count == 2


def test_text_and_samples_import_no_slow_library(write_file):
    write_file("t.labels", "good\nbad\ngood\n")
    script = (
        "import sys; from featurestream.readers import load;"
        "load('sample:wdbc'); load(sys.argv[1]).features.to_block();"
        "print(*{'pandas', 'scipy', 'sklearn', 'arff'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write_file("t.data", "1 u\n2 v\n3 u\n")]
    assert subprocess.check_output(command, text=True).split() == []
