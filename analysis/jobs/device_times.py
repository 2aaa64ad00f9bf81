"""When a rank's device ran its iterations. The record says only when the host began them, and a host may run ahead."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.readers.record import Record
from rankprof.analysis.tables.iterations import Iterations
from rankprof.schema import FORWARD, TRAIN, UNFINISHED

_QUICKEST_CLOCK = 1.0001  # a device's over its host's. Over days, such a drift would otherwise pass for a host's lead


def in_turn(earliest_ns: Array, lengths_ns: Array) -> Array:
    """The intervals of work that starts as early as it may, but not before the work ahead of it is over."""
    before_ns = (np.cumsum(lengths_ns) - lengths_ns) / _QUICKEST_CLOCK
    starts_ns = before_ns + np.maximum.accumulate(earliest_ns - before_ns)
    return np.column_stack([starts_ns, starts_ns + lengths_ns])


def times_of(table: Iterations) -> Array:
    """By iteration: its start and its length on the host, and its length on the device, or else on the host again."""
    device_ns = np.where(np.isnan(table["device_ns"]), table["host_ns"], table["device_ns"])
    return np.column_stack([table["at_us"] * 1000, table["host_ns"], device_ns])


def _other_phases(record: Record) -> Array:
    """Those on other threads have no parts, and take no time from training."""
    has_parts = TRAIN not in record.phases or not np.isnan(record.phases[TRAIN].part_ns(FORWARD)).all()
    tables = (table for phase, table in record.phases.items() if phase != TRAIN)
    every = (times_of(each.take(~np.isnan(each.part_ns(FORWARD))) if has_parts else each) for each in tables)
    rows: Array = np.concatenate([np.empty((0, 3)), *every])
    return rows[np.argsort(rows[:, 0])]


class DeviceTimes:
    """`origin_ns` is added to all of the record's times."""

    def __init__(self, record: Record, origin_ns: int) -> None:
        table, shift = record.phases.get(TRAIN), np.array([origin_ns, 0, 0])
        own = np.empty((0, 3)) if table is None else times_of(table.take(table.flags & UNFINISHED == 0)) + shift
        others = _other_phases(record) + shift
        self.host_starts_ns, self.lengths_ns = own[:, 0], own[:, 2]
        # A training iteration's time lacks that of the iterations inside it.
        last_ns = own[-1, :2].sum() if len(own) else -np.inf
        for start_ns, host_ns, _ in others[others[:, 0] >= own[-1:, 0].min(initial=np.inf)].tolist():
            last_ns += host_ns * (start_ns < last_ns)
        edges_ns = np.append(own[:, 0], last_ns)
        inside_ns = np.diff(np.append(0, np.cumsum(others[:, 2]))[others[:, 0].searchsorted(edges_ns)])
        self.training = in_turn(own[:, 0], own[:, 2] + inside_ns)
        self._host_ns, self._device_ns = np.empty(0), np.empty(0)
        if len(own):
            self._add_moments(edges_ns, np.append(self.training[:, 0], self.training[-1, 1]))
        self.others = in_turn(self.reached_ns(others[:, 0]), others[:, 2])
        self._add_moments(others[:, :2].sum(axis=1), self.others[:, 1])

    def _add_moments(self, host_ns: Array, device_ns: Array) -> None:
        order = np.argsort(host_ns := np.append(self._host_ns, host_ns), kind="stable")
        self._host_ns = host_ns[order]
        self._device_ns = np.maximum.accumulate(np.append(self._device_ns, device_ns)[order])

    def reached_ns(self, host_ns: Array | float) -> Array:
        """When the device had done the iterations that its host had queued by then."""
        done_ns = np.append(-np.inf, self._device_ns)[self._host_ns.searchsorted(host_ns, "right")]
        found: Array = np.maximum(host_ns, done_ns)
        return found
