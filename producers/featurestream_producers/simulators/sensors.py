"""Simulates a plant of 20 units with 10 sensors each, sampled once per minute.

A reading is the scaled sum of the sensor's drift, its unit's drift, a daily cycle and measurement
noise. Each causal sensor is therefore correlated with the nine others of its unit.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, pairwise, product
from typing import Literal

import numpy as np

from featurestream.columns import Floats
from featurestream_producers.simulators import simulation
from featurestream_producers.simulators.simulation import DAY_MINUTES, SimulatedRecord

type Scenario = Literal["steady", "change", "rare", "fleet"]

_UNITS = "reactor boiler condenser compressor separator stripper cooler heater mixer filter \
pump fan turbine dryer kiln mill press tank valve conveyor"
_QUANTITIES = "pressure temperature flow level vibration current voltage speed torque humidity"
SENSORS = ["_".join(pair) for pair in product(_UNITS.split(), _QUANTITIES.split())]
HORIZON = 5
CAUSE_DELAYS = 6, 10, 15
"""Minutes from each of the three causes to the fault."""
DAYS_PER_REGIME = 3

_CAUSE_SIGNS = 1, -1, 1
_FAULT_THRESHOLD = 1.3
_FAULT_NOISE = 0.5
_PRECURSOR_AMPLITUDE = 2.0
_PRECURSOR_RAMP_MINUTES = 10
_MISSING_PROBABILITY = 0.005
_DAILY_FAILURE_RATES = {"rare": [2.0], "fleet": [1.0, 3.0, 6.0, 12.0]}  # One per machine.
_DAY_COUNTS = {"steady": 3, "change": 2 * DAYS_PER_REGIME, "rare": 8, "fleet": 3}


@dataclass(frozen=True)
class PlantSimulator:
    """The scenarios:

    - ``steady``: the fault is on while a noisy sum of three delayed sensors exceeds a threshold.
    - ``change``: the same, but with three other sensors every `DAYS_PER_REGIME` days.
    - ``rare``: one failure in three windows, before which three sensors ramp by 2σ.
    - ``fleet``: four machines with different offsets and failure rates. No sensor is causal.
    """

    seed: int = 0
    scenario: Scenario = "steady"
    file_names = "readings.jsonl", "faults.jsonl"

    @property
    def default_day_count(self) -> int:
        return _DAY_COUNTS[self.scenario]

    def get_causes(self, day: int = 0) -> list[str]:
        """Return the causal sensors on `day`, in the order of `CAUSE_DELAYS`."""
        regime = day // DAYS_PER_REGIME if self.scenario == "change" else 0
        order = np.random.default_rng([self.seed, 1]).permutation(SENSORS)
        return [] if self.scenario == "fleet" else np.roll(order, -3 * regime)[:3].tolist()

    def iter_records(self) -> Iterator[SimulatedRecord]:
        rates = _DAILY_FAILURE_RATES.get(self.scenario, [0.0])
        for machine_days in zip(*map(self._iter_machine_days, count(), rates), strict=True):
            yield from sorted(record for records in machine_days for record in records)

    def render_config(self, signal_input: str, label_input: str) -> str:
        window = "4h" if self.scenario == "rare" else "1d"
        entity = 'entity = "machine"\n' if self.scenario == "fleet" else ""
        target = 'value = "fault"'
        if self.scenario in _DAILY_FAILURE_RATES:
            target = 'failure = { event = "failed" }\nrecovery = { event = "repaired" }'
            target += '\nreach = "7d"'
        return (
            f'name = "plant"\nbucket = "1m"\nwindow = "{window}"\n{entity}\n[sensors]\n'
            f'{signal_input}\n\n[labels]\n{label_input}\n{target}\nhorizon = "{HORIZON}m"\n'
        )

    def _iter_machine_days(self, index: int, daily_rate: float) -> Iterator[list[SimulatedRecord]]:
        rng = np.random.default_rng([self.seed, 2, index])
        scales = 10 ** np.random.default_rng([self.seed, 3]).uniform(-1, 1, len(SENSORS))
        offsets = 50 + 3 * rng.standard_normal(len(SENSORS))
        entity = {"machine": f"machine-{index + 1}"} if self.scenario == "fleet" else {}
        reading_file, label_file = self.file_names
        for day, (previous_state, state) in enumerate(pairwise(_iter_daily_states(rng))):
            causes = [SENSORS.index(name) for name in self.get_causes(day)]
            labels: list[tuple[int, dict[str, object]]] = []
            if not daily_rate:
                faults = _sample_faults(rng, np.vstack([previous_state, state])[:, causes])
                labels = [(minute, {"fault": int(fault)}) for minute, fault in enumerate(faults)]
            for minute in simulation.sample_failure_minutes(rng, daily_rate):
                _add_precursors(state, causes, minute)
                labels.append((minute, {"event": "failed"}))
                labels.append((minute + simulation.REPAIR_MINUTES, {"event": "repaired"}))
            measured = (offsets + state + 0.1 * rng.standard_normal(state.shape)) * scales
            measured[rng.random(state.shape) < _MISSING_PROBABILITY] = np.nan
            rows = (dict(zip(SENSORS, row, strict=True)) for row in measured.round(3).tolist())
            yield [
                SimulatedRecord.from_fields(day * DAY_MINUTES + minute, name, {**entity, **fields})
                for name, entries in [(reading_file, enumerate(rows)), (label_file, labels)]
                for minute, fields in entries
            ]


def _iter_daily_states(rng: np.random.Generator) -> Iterator[Floats]:
    """Yield each day's noiseless, unit-variance values, with shape (minute, sensor)."""
    sensor_count, unit_count = len(SENSORS), len(_UNITS.split())
    phases = np.arange(DAY_MINUTES)[:, np.newaxis] / DAY_MINUTES + rng.random(sensor_count)
    cycle = np.sqrt(2) * np.sin(2 * np.pi * phases)
    for drifts in simulation.iter_ar1_days(rng, rng.uniform(0.8, 0.98, sensor_count + unit_count)):
        sensor_drift = drifts[:, :sensor_count]
        unit_drift = drifts[:, sensor_count:].repeat(sensor_count // unit_count, axis=1)
        yield np.sqrt(0.7) * sensor_drift + np.sqrt(0.25) * unit_drift + np.sqrt(0.05) * cycle


def _sample_faults(rng: np.random.Generator, causes: Floats) -> list[bool]:
    """Return one day's faults. `causes` covers that day and the one before it."""
    delayed = [causes[DAY_MINUTES - lag : -lag, index] for index, lag in enumerate(CAUSE_DELAYS)]
    noise = _FAULT_NOISE * rng.standard_normal(DAY_MINUTES)
    return list(np.dot(_CAUSE_SIGNS, delayed) / np.sqrt(3) + noise > _FAULT_THRESHOLD)


def _add_precursors(state: Floats, causes: list[int], failure_minute: int) -> None:
    relative_minutes = np.arange(-failure_minute, 1)
    for cause, delay, sign in zip(causes, CAUSE_DELAYS, _CAUSE_SIGNS, strict=False):
        ramp = np.clip((relative_minutes + delay) / _PRECURSOR_RAMP_MINUTES + 1, 0, 1)
        state[: failure_minute + 1, cause] += sign * _PRECURSOR_AMPLITUDE * ramp
