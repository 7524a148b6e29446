"""The metrics catalogue."""

from docs.generate import DOCS_DIRECTORY, GENERATORS
from featurestream.observability.metrics import CATALOGUE


def test_metrics_page_matches_catalogue():
    page = (DOCS_DIRECTORY / "metrics.md").read_text("utf-8")
    assert page == GENERATORS["metrics.md"](), "run python -m docs.generate"
    assert all(f"| `{metric.name}` |" in page for metric in CATALOGUE)
