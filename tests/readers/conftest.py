import pytest

from tests.readers.example_table import CSV_TEXT, load_path


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def load_content(write_file):
    def load_content(content, *targets, name="table.csv", **options):
        return load_path(write_file(name, content), *targets, **options)

    return load_content


@pytest.fixture
def csv_path(write_file):
    return write_file("t.csv", CSV_TEXT)
