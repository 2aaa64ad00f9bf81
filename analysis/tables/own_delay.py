"""Where a device idles in an iteration with detail only because rankprof's own hooks hold its host up.

Such idle time is no work of the job's. It lengthens the iteration, or takes the place of waiting for transfers that run
meanwhile.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator

from rankprof.analysis.tables.intervals import Coverage, is_timed
from rankprof.schema import PART, TRANSFER, WAIT, Detail, Iteration, Row

_WITH_WRAPPERS = 1.4  # times the hooks' measured time. The rest goes on our wrappers, and on what we evict from caches
_LEAST_SHARE = 0.02  # of an iteration
_IDLE_LAG_NS = 100_000  # beyond the least delay of any event
_CLOSE_NS = 1_000_000  # between events that are further apart, the device may have had long kernels


class OwnDelay:
    def __init__(self, iteration: Iteration, detail: Detail, waits: list[Row], without_detail: float = 1) -> None:
        """`without_detail` is the share of a run's iterations that are spared the delay. It scales the results."""
        own_ns = _WITH_WRAPPERS * detail.own_ns
        # On the CPU, the hooks' time also holds that in which they have let the job's other threads and ranks run.
        counts = detail.stream is not None and own_ns > _LEAST_SHARE * (iteration.device_ns or 0)
        self.host_ns = own_ns * without_detail if counts else 0
        rows = detail.rows if self.host_ns else []
        self._hooked_ns = sorted(row.host_start_ns for row in rows if row.kind in (TRANSFER, WAIT))
        self._idle = Coverage(self._idle_stretches(detail, waits) if self.host_ns else ())
        self._share = min(without_detail, self.host_ns / max(self._idle.total_ns, 1))
        self.total_ns = self._share * self._idle.total_ns

    def within_ns(self, start_ns: int, end_ns: int) -> int:
        """Between two moments on the device."""
        return round(self._share * self._idle.within_ns(start_ns, end_ns)) if self.total_ns else 0

    def on_host_ns(self, start_ns: int, end_ns: int) -> int:
        """The hooks' time between two moments on the host. They take about as long for each transfer and wait."""
        count = bisect.bisect_left(self._hooked_ns, end_ns) - bisect.bisect_left(self._hooked_ns, start_ns)
        return round(self.host_ns * count / len(self._hooked_ns)) if count else 0

    def _idle_stretches(self, detail: Detail, waits: list[Row]) -> Iterator[Row]:
        """Each ends in an event that the device passed as soon as the host had queued it."""
        events = _events(detail)
        idle_lag_ns = min((device_ns - host_ns for device_ns, host_ns in events), default=0) + _IDLE_LAG_NS
        waited = Coverage(filter(is_timed, waits))
        for (start_ns, host_start_ns), (end_ns, host_end_ns) in zip(events, events[1:]):
            if end_ns - host_end_ns < idle_lag_ns:
                ns = end_ns - start_ns - waited.within_ns(start_ns, end_ns)
                ns = ns if ns < _CLOSE_NS else min(ns, self.on_host_ns(host_start_ns, host_end_ns))
                yield Row(PART, "", None, None, 0, None, start_ns, ns)


def _events(detail: Detail) -> list[tuple[int, int]]:
    """Those of the compute stream, in order: when the device passed each, and when the host queued it."""
    events = set()
    for row in detail.rows:
        if row.stream == detail.stream and row.device_start_ns is not None and row.kind in (PART, TRANSFER, WAIT):
            events.add((row.device_start_ns, row.host_start_ns))
            if row.kind != TRANSFER and row.device_ns is not None and row.host_ns is not None:
                events.add((row.device_start_ns + row.device_ns, row.host_start_ns + row.host_ns))
    return sorted(events)
