"""A substitute for Sieve that records what it receives, and discards every column."""

import numpy as np

from featurestream.decisions import DecisionType, Reason
from featurestream.methods.base import Method
from featurestream.methods.decision_buffer import create_rows


class RecordingMethod(Method):
    """The fixture `recorded_methods` resets `instances`, and registers this class as `sieve`."""

    instances: list[RecordingMethod]

    def __init__(self, settings, target, kept, budget):
        self.target = target
        self.kept = kept
        self.columns = {}
        self.instances.append(self)

    def process_block(self, block, position):
        self.columns.update(zip(block.names, block.values, strict=True))
        positions = range(position, position + len(block))
        return create_rows(positions, DecisionType.DISCARDED, Reason.IRRELEVANT)

    def finish(self):
        return self.get_selection()

    def get_selection(self):
        return create_rows([], DecisionType.SELECTED, Reason.CORE)

    def get_retained_positions(self):
        return np.empty(0, np.int64)

    def get_retained_column(self, position):
        raise KeyError(position)

    def get_state(self):
        return {}

    def set_state(self, state, columns):
        pass
