from contextlib import ExitStack

import pytest

from tests.services.forked_worker import ForkedWorker
from tests.services.topics import create_cluster


@pytest.fixture
def single_partition(kafka_node):
    """A cluster on Apache Kafka whose topics have one partition."""
    return create_cluster(kafka_node.address)


@pytest.fixture
def start_worker(tmp_path):
    """A function that starts a worker process. Workers with equal names share a state directory."""
    with ExitStack() as stack:

        def start_process(cluster, name="worker", session_timeout=30, **options):
            worker = ForkedWorker(
                cluster.connection, tmp_path / name, session_timeout=session_timeout, **options
            )
            return stack.enter_context(worker)

        yield start_process
