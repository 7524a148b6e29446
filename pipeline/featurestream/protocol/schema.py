"""The protocol's JSON Schemas. ``python -m featurestream.protocol.schema`` writes ``schemas/``."""

from pathlib import Path
from typing import Any

import msgspec

from featurestream.protocol import PROTOCOL_VERSION
from featurestream.protocol.events import Event, Status
from featurestream.protocol.messages import Message

_TYPES = {"message": Message, "event": Event, "status": Status}


def generate_schemas() -> dict[str, dict[str, Any]]:
    return {
        name: {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": f"A featurestream {name}, format version {PROTOCOL_VERSION}",
            **msgspec.json.schema(protocol_type),
        }
        for name, protocol_type in _TYPES.items()
    }


def write_schemas(output_directory: Path) -> None:
    output_directory.mkdir(exist_ok=True)
    for name, schema in generate_schemas().items():
        text = msgspec.json.format(msgspec.json.encode(schema))
        (output_directory / f"{name}.json").write_bytes(text + b"\n")


if __name__ == "__main__":
    write_schemas(Path("schemas"))
