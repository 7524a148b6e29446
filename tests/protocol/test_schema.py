"""The published JSON schemas."""

import json
from pathlib import Path

import jsonschema
import pytest

from featurestream.protocol import events, schema
from tests.jobs.harness import check_schema

ROOT = Path(__file__).parents[2]
SCHEMAS = schema.generate_schemas()


@pytest.mark.parametrize("name", SCHEMAS)
def test_published_schema_is_up_to_date(name):
    published = json.loads((ROOT / f"schemas/{name}.json").read_text())
    expected = json.loads(json.dumps(SCHEMAS[name]))
    assert published == expected, "run: python -m featurestream.protocol.schema"
    jsonschema.Draft202012Validator.check_schema(published)


def test_docs_list_every_rejection_reason():
    page = (ROOT / "docs/messages.md").read_text()
    for reason, description in events.REJECTION_REASONS.items():
        assert f"| `{reason}` | {description} |" in page


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("message", '{"type": "column", "name": "a"}'),
        ("message", '{"type": "finish", "version": 2}'),
        ("event", '{"type": "deleted", "job": "a", "run": 0, "seq": "0", "expired": false}'),
        ("status", '{"job": "a"}'),
    ],
)
def test_schema_rejects_an_invalid_document(name, document):
    with pytest.raises(jsonschema.ValidationError):
        check_schema(name, document)
