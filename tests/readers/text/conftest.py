import pytest

from featurestream.readers import text


@pytest.fixture(params=["numpy", "arrow"], autouse=True)
def parser(request, monkeypatch):
    """Run each test with both parsers, between which the file size normally decides."""
    monkeypatch.setattr(text, "_should_use_arrow", lambda *_: request.param == "arrow")


@pytest.fixture
def parse_column(load_content):
    def parse_column(*cells, delimiter=",", **options):
        """Write ``cells`` as the first column of a file, and return its parsed values."""
        rows = "".join(f"{cell}{delimiter}{row % 2}\n" for row, cell in enumerate(cells))
        dataset = load_content(f"a{delimiter}y\n{rows}", "y", **options)
        return dataset.features.to_arrow()["a"].to_pylist()

    return parse_column
