"""The README and the docs, parsed as Markdown."""

import re
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
DOCS = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
PAGES = ["README.md", "CHANGELOG.md", *DOCS]


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))


def _list_inline_tokens(page):
    return [child for token in _parse_tokens(page) for child in token.children or ()]


def list_blocks(page):
    """Return each block's language and text. An indented block has no language."""
    kinds = "fence", "code_block"
    return [(token.info, token.content) for token in _parse_tokens(page) if token.type in kinds]


def list_code_spans(page):
    return [token.content for token in _list_inline_tokens(page) if token.type == "code_inline"]


def list_links(page):
    return [
        link
        for token in _list_inline_tokens(page)
        if (link := token.attrGet("href") or token.attrGet("src"))
    ]


def list_anchors(page):
    titles = [
        text.content for tag, text in pairwise(_parse_tokens(page)) if tag.type == "heading_open"
    ]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
