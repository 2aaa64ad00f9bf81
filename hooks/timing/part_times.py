"""How one iteration's time divides into parts. An edge is a mark at which a part begins; it lasts until the next."""

from __future__ import annotations

from operator import itemgetter

from rankprof.hooks.timing.marks import MAX_INTERVALS, Interval, Mark
from rankprof.schema import ALL_PARTS, DATA, NO_GRAD, OTHER, PART, PARTS, PAUSED

_ZEROS = dict.fromkeys((*ALL_PARTS, PAUSED), 0)
_in_order = itemgetter(*PARTS)


class PartTimes:
    def __init__(self, start: Mark) -> None:
        self.edges = [start]
        # The other attributes add up the edges that have been read.
        self.stretches: list[Interval] = []  # with detail, one for each stretch of any part but `OTHER`
        self.paused_host_ns = 0
        self.paused_ns: int | None = 0
        self._sums_ns = _ZEROS.copy()
        self._known = True
        self.has_data = False
        # These two are kept only where stacks are sampled.
        self.host_ns: dict[str, int] = {}  # by part
        self.least_lag_ns: int | None = None  # the device's clock less the host's, over the edges

    def pause_since(self, first: Mark | None) -> list[tuple[Mark, str]]:
        """Gives up the time since an edge, which belongs to an iteration inside this one. Returns the edges' parts."""
        parts = [(edge, edge.part) for edge in self.edges[self.edges.index(first) :]] if first in self.edges else []
        for edge, _ in parts:
            edge.part = PAUSED
        return parts

    def relabel_since(self, first: Mark | None, part: str, also: str = NO_GRAD) -> None:
        """Gives a part the time since an edge, as far as that was in no part or in the part `also`."""
        if first is not None and first in self.edges:
            for edge in self.edges[self.edges.index(first) :]:
                edge.part = part if edge.part in (OTHER, also) else edge.part

    def add_up(self, detailed: bool, has_samples: bool) -> None:
        edges, sums_ns, count = self.edges, self._sums_ns, 0
        start = edges[0]
        for end in edges[1:]:
            if start.device_ns is not None and end.device_ns is not None and start.part is not PAUSED:
                sums_ns[start.part] += end.device_ns - start.device_ns
            elif start.is_read() and end.is_read():
                self._add_unusual(start, end)
            else:
                break
            if detailed and start.part is not OTHER and len(self.stretches) < MAX_INTERVALS:
                self.stretches.append(Interval(PART, start.part, None, start))
                self.stretches[-1].end = end
            if has_samples:
                self._add_host_time(start, end)
            self.has_data |= start.part is DATA
            start, count = end, count + 1
        del edges[:count]

    def _add_host_time(self, start: Mark, end: Mark) -> None:
        if start.part is not PAUSED:
            self.host_ns[start.part] = self.host_ns.get(start.part, 0) + end.host_ns - start.host_ns
        if end.device_ns is not None and (self.least_lag_ns is None or end.device_ns - end.host_ns < self.least_lag_ns):
            self.least_lag_ns = end.device_ns - end.host_ns

    def _add_unusual(self, start: Mark, end: Mark) -> None:
        """Adds a pause, or a stretch with an edge that has no event of its own."""
        start_ns, end_ns = start.on_device(), end.on_device()
        if start_ns is None or end_ns is None:
            self._known = False
        else:
            self._sums_ns[start.part] += end_ns - start_ns
        if start.part is PAUSED:
            self.paused_host_ns += end.host_ns - start.host_ns
            self.paused_ns = None if None in (self.paused_ns, start_ns, end_ns) else self._sums_ns[PAUSED]

    def totals_ns(self) -> tuple[int, ...] | None:
        """The time of each part. None if any is unknown, or if marks on different streams have come out of order."""
        return _in_order(self._sums_ns) if self._known and min(self._sums_ns.values()) >= 0 else None
