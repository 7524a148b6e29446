import shlex
import subprocess
import sys
import time
from itertools import islice

import pytest
from click.testing import CliRunner
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from featurestream.cli.ingest import simulate
from featurestream_producers.ingest.config import IngestConfig
from featurestream_producers.simulators.logs import ShopSimulator
from featurestream_producers.simulators.sensors import PlantSimulator


@pytest.mark.parametrize("simulator_class", [PlantSimulator, ShopSimulator])
def test_seed_determines_the_records(simulator_class):
    first, repeated, other = (
        list(islice(simulator_class(seed).iter_records(), 50)) for seed in (1, 1, 2)
    )
    assert first == repeated != other


@pytest.mark.parametrize("file_name", ["ingest.toml", "shop.log"])
def test_existing_file_is_overwritten_only_with_force(tmp_path, file_name):
    (tmp_path / file_name).write_text("original")
    arguments = ["logs", str(tmp_path), "--days", "1"]
    assert "--force" in str(CliRunner().invoke(simulate, arguments).exception)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {file_name: "original"}
    assert CliRunner().invoke(simulate, [*arguments, "--force"]).exit_code == 0
    assert (tmp_path / file_name).read_text() != "original"


def test_kafka_feed_resumes_after_a_restart(kafka, tmp_path):
    connection = kafka.connection
    command = [sys.executable, "-m", "featurestream", "simulate", "logs", tmp_path]
    command += ["--broker", connection.broker, "--topic-prefix", connection.topic_prefix]
    consumer = Consumer(connection.to_librdkafka_config(**{"group.id": "test"}))
    consumed = []
    for is_restart in False, True:
        with subprocess.Popen([*command, "--speed", "60000"], stdout=subprocess.PIPE) as feed:
            try:
                assert feed.stdout.readline().startswith(b"Sending")
                topic = IngestConfig.from_file(tmp_path / "ingest.toml").logs.topic
                partition = TopicPartition(topic, 0, OFFSET_BEGINNING)
                if is_restart:
                    expected_count = consumer.get_watermark_offsets(partition)[1] + 2000
                else:
                    expected_count = 2000
                    consumer.assign([partition])
                deadline = time.monotonic() + 60
                while len(consumed) < expected_count and time.monotonic() < deadline:
                    consumed += [message.value() for message in consumer.consume(1000, 0.1)]
            finally:
                feed.terminate()
    consumer.close()
    records = ShopSimulator().iter_records()
    lines = (record.value for record in records if record.file_name == "shop.log")
    assert consumed[:expected_count] == list(islice(lines, expected_count))


def test_suggested_command_is_shell_quoted(tmp_path):
    directory = tmp_path / "my shop's log"
    result = CliRunner().invoke(simulate, ["logs", str(directory), "--days", "1"])
    expected = ["featurestream", "ingest", str(directory / "ingest.toml")]
    assert shlex.split(result.stdout)[-3:] == expected
