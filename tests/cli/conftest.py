import json

import pytest
from click.testing import CliRunner

from featurestream.cli import featurestream


@pytest.fixture
def cli():
    """Run a command in this process, and return its standard output, parsed if it is JSON."""

    def run_command(*arguments):
        result = CliRunner().invoke(featurestream, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run_command


@pytest.fixture
def kafka_environment(kafka, monkeypatch):
    """Point commands and clients at this test's topics on Apache Kafka."""
    monkeypatch.setenv("FEATURESTREAM_BROKER", kafka.connection.broker)
    monkeypatch.setenv("FEATURESTREAM_TOPIC_PREFIX", kafka.connection.topic_prefix)
