"""The links, commands and options in the docs exist, and the generated files are current."""

import re
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest

from docs.generate import DOCS_DIRECTORY, GENERATORS, PUBLIC_API
from featurestream import __all__ as EXPORTS  # noqa: N812
from featurestream.cli import featurestream
from tests.docs.pages import DOCS, PAGES, ROOT, list_anchors, list_code_spans, list_links


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in map(urlsplit, list_links(page)):
        if not link.scheme:
            target = (ROOT / page).parent / link.path if link.path else ROOT / page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in list_anchors(target), link.geturl()


def test_the_readme_lists_every_page():
    table = (ROOT / "README.md").read_text("utf-8").partition("## Docs")[2]
    assert sorted(re.findall(r"\((docs/.*?)\)", table)) == DOCS


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_options_in_the_prose_exist(page):
    options = {
        name: {flag for option in command.params for flag in option.opts + option.secondary_opts}
        for name, command in featurestream.commands.items()
    }
    for span in list_code_spans(page):
        match span.removeprefix("featurestream ").split():
            case ["python", "-m", module, *_]:
                assert find_spec(module), span
            case ["python", script, *_] if script.endswith(".py"):
                assert (ROOT / script).exists(), span
            case [command, *rest] if command in options or span.startswith("featurestream "):
                assert {word for word in rest if word.startswith("--")} <= options[command], span
            # The benchmarks have options of their own.
            case [option, *_] if option.startswith("--") and page != "docs/benchmarks.md":
                assert option in {"--help"}.union(*options.values()), span


@pytest.mark.parametrize("file_name", GENERATORS)
def test_generated_files_are_current(file_name):
    content = (DOCS_DIRECTORY / file_name).read_text("utf-8")
    assert content == GENERATORS[file_name](), "run python -m docs.generate"


def test_the_picture_shows_a_selection():
    assert "worst texture" in (DOCS_DIRECTORY / "run.svg").read_text("utf-8")


def test_the_api_reference_has_every_export():
    assert set(EXPORTS) <= {item.__name__ for item, _ in PUBLIC_API}
