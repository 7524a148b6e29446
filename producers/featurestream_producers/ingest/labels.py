"""Computes each row's target: a future label value, or whether a failure follows.

A target has the shape of the grid, (entity count, bucket count), and is NaN where it is unknown.
"""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurestream.columns import Floats
from featurestream_producers.ingest.config import Schedule
from featurestream_producers.ingest.features import FeatureGrid
from featurestream_producers.ingest.formats import FAILURE


class Outage(NamedTuple):
    """The buckets from a failure to its recovery, both inclusive."""

    entity: str
    first_bucket: int
    last_bucket: int


def _find_outages(labels: pa.Table, downtime: int) -> list[Outage]:
    """Pair the failures and recoveries in `labels`, which is sorted by entity and time.

    Without a recovery, an outage lasts `downtime`. A failure during an outage extends it.
    """
    outages: list[Outage] = []
    is_down = False
    for entity, kind, bucket in map(itemgetter("entity", "text", "bucket"), labels.to_pylist()):
        previous = outages[-1] if outages and outages[-1].entity == entity else None
        if kind != FAILURE:
            if previous and is_down:
                outages[-1] = previous._replace(last_bucket=bucket)
        elif previous and bucket <= previous.last_bucket:
            outages[-1] = previous._replace(last_bucket=bucket + downtime)
        else:
            outages.append(Outage(entity, bucket, bucket + downtime))
        is_down = kind == FAILURE
    return outages


def compute_failure_target(
    grid: FeatureGrid, labels: pa.Table, schedule: Schedule, first_open_bucket: int
) -> tuple[Floats, list[int]]:
    """Return the binary target, and the bucket of each failure that has a positive row."""
    buckets = np.arange(grid.start, grid.end)
    is_final = buckets + schedule.horizon + schedule.wait < first_open_bucket
    target = np.tile(np.where(is_final, 0.0, np.nan), (len(grid.entities), 1))
    entity_indices = {entity: index for index, entity in enumerate(grid.entities)}

    def get_cells(entity: str, start: int, stop: int) -> tuple[int, slice]:
        return entity_indices[entity], slice(max(start - grid.start, 0), max(stop - grid.start, 0))

    outages = _find_outages(labels, schedule.downtime)
    outages = [outage for outage in outages if outage.entity in entity_indices]
    horizons = [get_cells(entity, first - schedule.horizon, first) for entity, first, _ in outages]
    for cells in horizons:
        target[cells] = 1.0
    for entity, first, last in outages:
        target[get_cells(entity, first, last + 1)] = np.nan
    target[~grid.has_row] = np.nan
    pairs = zip(outages, horizons, strict=True)
    return target, [outage.first_bucket for outage, cells in pairs if (target[cells] == 1).any()]


def compute_value_target(
    grid: FeatureGrid, labels: pa.Table, horizon: int
) -> tuple[Floats, list[str]]:
    """Return the last label of the bucket `horizon` after each row, and the class names.

    If any label is text, the target holds indices into the class names. Otherwise there are none.
    """
    frame = labels.to_pandas().drop_duplicates(["entity", "bucket"], keep="last")
    frame = frame[frame["entity"].isin(grid.entities)]
    frame = frame[frame["bucket"].between(grid.start + horizon, grid.end + horizon - 1)]
    values, classes = frame["value"].to_numpy(), np.empty(0, str)
    if frame["text"].notna().any():
        texts = frame["text"].fillna(frame["value"].map("{:.15g}".format))
        classes, values = np.unique(texts.to_numpy(str), return_inverse=True)
    target = np.full(grid.has_row.shape, np.nan)
    entity_indices = np.searchsorted(np.array(grid.entities, str), frame["entity"].to_numpy(str))
    target[entity_indices, frame["bucket"].to_numpy() - horizon - grid.start] = values
    target[~grid.has_row] = np.nan
    return target, [*map(str, classes)]
