"""Where a device idles in an iteration with detail only because rankprof's own hooks hold its host up.

Such idle time is no work of the job's. It lengthens the iteration, or takes the place of waiting for transfers that run
meanwhile.
"""

from __future__ import annotations

from rankprof.analysis.tables.intervals import Coverage
from rankprof.schema import GATED, PART, TRANSFER, WAIT, Detail, Iteration, Row

_WITH_WRAPPERS = 1.4  # times the hooks' measured time. The rest goes on our wrappers, and on what we evict from caches
_LEAST_SHARE = 0.02  # of an iteration
_IDLE_LAG_NS = 100_000  # beyond the least delay of any event
_CLOSE_NS = 1_000_000  # between events that are further apart, the device may have had long kernels


class OwnDelay:
    def __init__(self, iteration: Iteration, detail: Detail, waits: list[Row]) -> None:
        own_ns = _WITH_WRAPPERS * detail.own_ns
        # With barriers, every iteration has detail, so the job's time includes that.
        is_rare = not iteration.flags & GATED
        self.host_ns = own_ns if is_rare and own_ns > _LEAST_SHARE * (iteration.device_ns or 0) else 0
        self._idle = Coverage(_idle_between_events(detail, waits) if self.host_ns else ())
        self._share = min(1, self.host_ns / max(self._idle.total_ns, 1))
        self.total_ns = self._share * self._idle.total_ns

    def within_ns(self, start_ns: int, end_ns: int) -> int:
        return round(self._share * self._idle.within_ns(start_ns, end_ns)) if self.total_ns else 0


def _idle_between_events(detail: Detail, waits: list[Row]) -> list[Row]:
    """The short stretches outside waits that end in an event which the device passed as soon as it was queued."""
    lags_ns: dict[int, int] = {}  # by the device's time
    for row in detail.rows:
        if row.stream == detail.stream and row.device_start_ns is not None and row.kind in (PART, TRANSFER, WAIT):
            lags_ns[row.device_start_ns] = row.device_start_ns - row.host_start_ns
            if row.kind != TRANSFER and row.device_ns is not None and row.host_ns is not None:
                lags_ns[row.device_start_ns + row.device_ns] = (
                    lags_ns[row.device_start_ns] + row.device_ns - row.host_ns
                )
    times_ns, idle_lag_ns = sorted(lags_ns), min(lags_ns.values(), default=0) + _IDLE_LAG_NS
    waited = Coverage(row for row in waits if row.device_start_ns is not None and row.device_ns is not None)
    return [
        Row(PART, "", None, None, 0, None, start_ns, end_ns - start_ns - waited.within_ns(start_ns, end_ns))
        for start_ns, end_ns in zip(times_ns, times_ns[1:])
        if end_ns - start_ns < _CLOSE_NS and lags_ns[end_ns] < idle_lag_ns
    ]
