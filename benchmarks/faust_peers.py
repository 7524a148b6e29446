"""Baseline Faust agents with the worker's fetch settings. Other benchmarks run them.

    python -m benchmarks.faust_peers {read,echo,store} BROKER TOPIC MESSAGE_COUNT
    python -m benchmarks.faust_peers bare STATE_DIRECTORY

The first form prints the wall time and the CPU time from the first message to the last, and sends
its events to the topic TOPIC-out.
"""

import asyncio
import os
import sys
import tempfile
import time
import uuid

import faust
from faust.transport.drivers import aiokafka as driver


def patch_fetch_wait(fetch_wait_ms):
    """Set aiokafka's maximum fetch wait, for which Faust has no setting."""
    create_consumer = driver.AIOKafkaConsumerThread._create_worker_consumer

    def create_patched_consumer(self, transport):
        consumer = create_consumer(self, transport)
        consumer._fetch_max_wait_ms = fetch_wait_ms
        return consumer

    driver.AIOKafkaConsumerThread._create_worker_consumer = create_patched_consumer


def create_app(broker, state_directory, fetch_wait_ms=100):
    patch_fetch_wait(fetch_wait_ms)
    return faust.App(
        f"peer-{uuid.uuid4().hex}",
        broker=f"kafka://{broker}",
        datadir=state_directory,
        store="rocksdb://",
        consumer_max_fetch_size=4 * 2**20,
        broker_max_poll_records=1000,
        stream_buffer_maxsize=4096,
        stream_recovery_delay=0,
        topic_disable_leader=True,
        topic_partitions=1,
        web_enabled=False,
        key_serializer="raw",
        value_serializer="raw",
    )


async def run_agent(mode, broker, topic, message_count, state_directory):
    """For each message, `read` does nothing, `echo` sends an event, and `store` also stores it."""
    app = create_app(broker, state_directory)
    finished = asyncio.Event()
    table = app.Table("columns", key_type=bytes, value_type=bytes) if mode == "store" else None

    @app.agent(app.topic(topic))
    async def process_messages(stream):
        delivery = None
        async for count, column in stream.enumerate(1):
            if count == 1:
                start_time = time.perf_counter()
                start_cpu_time = time.process_time()
            if table is not None:
                table[b"%d" % count] = column
            if mode != "read":
                event = b'{"seq":%d}' % count
                delivery = await app.producer.send(f"{topic}-out", b"job", event, 0, None, None)
            if count == message_count:
                if delivery is not None:
                    await delivery
                wall_time = time.perf_counter() - start_time
                print(wall_time, time.process_time() - start_cpu_time, flush=True)
                finished.set()

    await app.start()
    await finished.wait()


async def run_minimal_app(state_directory):
    """Start the embedded broker and an app, and exit the process at the first message."""
    from featurestream.kafka.embedded import start_embedded_cluster

    with start_embedded_cluster() as cluster:
        connection = cluster.connection
        app = create_app(connection.broker, state_directory, connection.fetch_wait_ms)

        @app.agent(app.topic(connection.features_topic))
        async def process_messages(stream):
            async for _ in stream:
                os._exit(0)

        await app.start()
        await app.producer.send(connection.features_topic, None, b"ready", 0, None, None)
        await asyncio.Event().wait()


def main():
    loop = asyncio.new_event_loop()
    match sys.argv[1:]:
        case ["bare", directory]:
            loop.run_until_complete(run_minimal_app(directory))
        case [mode, broker, topic, count]:
            with tempfile.TemporaryDirectory() as directory:
                loop.run_until_complete(run_agent(mode, broker, topic, int(count), directory))
        case _:
            sys.exit(__doc__)
    os._exit(0)  # Faust's threads would otherwise keep the process alive.


if __name__ == "__main__":
    main()
