"""Topic creation, topic validation and offset queries on Apache Kafka."""

import uuid

import pytest
from aiokafka.partitioner import DefaultPartitioner
from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic

from featurestream import Client, Connection
from featurestream.errors import BrokerError
from featurestream.kafka.admin import Cluster, fetch_offsets
from featurestream.worker.worker import Worker
from featurestream_producers.replay import ReplayProducer
from tests.jobs.harness import ExampleJob
from tests.services.processes import run_featurestream, wait_until
from tests.services.topics import send_messages


@pytest.fixture
def admin(kafka_node):
    return AdminClient({"bootstrap.servers": kafka_node.address})


@pytest.fixture
def new_connection(kafka_node):
    """A connection whose topics do not exist yet."""
    return Connection(kafka_node.address, f"{uuid.uuid4().hex[:8]}.")


def test_topics_are_created_with_equal_partition_counts_and_cleanup_policies(kafka, admin):
    policies = {}
    for topic in kafka.connection.topics:
        assert len(admin.list_topics(topic).topics[topic].partitions) == 2
        (config,) = admin.describe_configs([ConfigResource("topic", topic)]).values()
        policies[topic.split(".")[1]] = config.result()["cleanup.policy"].value
    assert policies == {
        "features": "delete",
        "decisions": "delete",
        "selections": "compact",
        "featurestream-state-changelog": "compact",
    }


@pytest.mark.parametrize("resized_topic_count", [1, 4])
def test_worker_exits_if_partition_count_changed(kafka, admin, tmp_path, resized_topic_count):
    with Worker(kafka, tmp_path).run_in_background():
        for index in range(6):
            with ReplayProducer(kafka, f"job-{index}") as producer:
                producer.open_job(ExampleJob().build_open_message(), wait=True)
    topics = kafka.connection.topics[:resized_topic_count]
    for future in admin.create_partitions([NewPartitions(topic, 3) for topic in topics]).values():
        future.result()
    wait_until(
        lambda: all(len(admin.list_topics().topics[topic].partitions) == 3 for topic in topics)
    )
    options = ["--state-dir", tmp_path, "--metrics-port", 0]
    result = run_featurestream("worker", *options, connection=kafka.connection, exit_code=2)
    assert "partition count" in result.stderr


def test_uncompacted_changelog_is_rejected(new_connection, admin):
    (future,) = admin.create_topics([NewTopic(new_connection.changelog_topic, 2)]).values()
    future.result()
    wait_until(lambda: new_connection.changelog_topic in admin.list_topics().topics)
    with pytest.raises(
        BrokerError, match=r"changelog requires cleanup\.policy=compact, got delete"
    ):
        Cluster(new_connection, create=True).validate_topics()


def test_client_does_not_create_topics(new_connection):
    with pytest.raises(BrokerError, match="start a worker first"):
        Client(new_connection)


def test_partitioner_matches_java_client(kafka):
    keys = [f"job-{index}-é".encode() for index in range(200)]
    expected = [DefaultPartitioner()(key, [0, 1], [0, 1]) for key in keys]
    assert [kafka.get_partition(key) for key in keys] == expected


def test_fetch_offsets_spans_topics_and_reports_errors_by_partition(kafka, admin):
    last_offset = send_messages(kafka, ExampleJob().build_messages(20))
    filled = kafka.connection.features_topic, kafka.get_partition(b"job")
    empty = kafka.connection.decisions_topic, 0
    missing = kafka.connection.decisions_topic, kafka.partition_count
    offsets, errors = fetch_offsets(admin, [filled, empty, missing], "latest", 10)
    assert offsets == {filled: last_offset + 1, empty: 0}
    assert errors.keys() == {missing}
    assert fetch_offsets(admin, [filled], "earliest", 10) == ({filled: 0}, {})
