"""Simulates a web shop's unstructured log and its outages.

The rate of every template, including the errors, follows the daily traffic and has independent
bursts. Two templates precede outages. Each misses one outage in five and also has false alarms.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from featurestream_producers.simulators import simulation
from featurestream_producers.simulators.simulation import DAY_MINUTES, SimulatedRecord

PRECURSOR_LINES = (
    "WARN connection pool is full, waited {} ms",
    "INFO garbage collection paused for {} ms",
)
_LINES_PER_MINUTE = dict.fromkeys(PRECURSOR_LINES, 0.05) | {
    "INFO GET /products/{} returned 200": 3.0,
    "INFO POST /cart/{} returned 201": 1.0,
    "INFO user u{} signed in": 0.6,
    "INFO order {} was paid by card": 0.4,
    "INFO order {} was paid by voucher": 0.1,
    "INFO sent receipt {} by mail": 0.4,
    "INFO search index refreshed in {} ms": 0.2,
    "INFO health check passed": 1.0,
    "DEBUG cache miss for key item:{}": 1.5,
    "DEBUG session s{} expired": 0.5,
    "WARN slow query took {} ms": 0.3,
    "WARN rate limit reached for client c{}": 0.2,
    "WARN retrying upload of image {}": 0.1,
    "ERROR payment {} was declined": 0.15,
    "ERROR GET /products/{} returned 404": 0.3,
    "ERROR mail server refused message {}": 0.05,
}
_OUTAGES_PER_DAY = 8
_FALSE_ALARMS_PER_DAY = 2
_PRECURSOR_PROBABILITY = 0.8
_PRECURSOR_MINUTE_RANGE = 5, 15
_PRECURSOR_LINES_PER_MINUTE = 1.5

_CONFIG_TEMPLATE = """\
name = "shop"
bucket = "1m"
window = "1d"

[logs]
{}

[labels]
{}
failure = {{ status = "down" }}
recovery = {{ status = "up" }}
horizon = "10m"
"""


@dataclass(frozen=True)
class ShopSimulator:
    seed: int = 0
    file_names = "shop.log", "outages.jsonl"
    default_day_count = 3

    def render_config(self, signal_input: str, label_input: str) -> str:
        return _CONFIG_TEMPLATE.format(signal_input, label_input)

    def iter_records(self) -> Iterator[SimulatedRecord]:
        rng = np.random.default_rng(self.seed)
        templates = list(_LINES_PER_MINUTE)
        log_file, label_file = self.file_names
        traffic = 1 - 0.6 * np.cos(2 * np.pi * np.arange(DAY_MINUTES) / DAY_MINUTES)
        for day, bursts in enumerate(simulation.iter_ar1_days(rng, np.full(len(templates), 0.95))):
            day_start = day * DAY_MINUTES
            rates = np.outer(traffic, list(_LINES_PER_MINUTE.values())) * np.exp(0.7 * bursts)
            outages = simulation.sample_failure_minutes(rng, _OUTAGES_PER_DAY)
            for index in range(len(PRECURSOR_LINES)):
                alarms = [minute for minute in outages if rng.random() < _PRECURSOR_PROBABILITY]
                alarms += simulation.sample_failure_minutes(rng, _FALSE_ALARMS_PER_DAY)
                for minute in alarms:
                    start = minute - rng.integers(*_PRECURSOR_MINUTE_RANGE, endpoint=True)
                    rates[start:minute, index] += _PRECURSOR_LINES_PER_MINUTE
            records = [
                SimulatedRecord.from_fields(day_start + minute, label_file, {"status": status})
                for outage in outages
                for minute, status in [(outage, "down"), (outage + simulation.REPAIR_MINUTES, "up")]
            ]
            for cell in np.arange(rates.size).repeat(rng.poisson(rates).ravel()).tolist():
                minute, index = divmod(cell, len(templates))
                time = day_start + minute + int(rng.integers(60)) / 60
                message = templates[index].format(rng.integers(10, 5000))
                line = f"{simulation.format_minute(time)} {message}"
                records.append(SimulatedRecord(time, log_file, line.encode()))
            yield from sorted(records)
