"""How one iteration's time divides into parts."""

from __future__ import annotations

from rankprof.hooks.marks import MAX_INTERVALS, Interval, Mark
from rankprof.schema import OTHER, PART, PARTS, PAUSED

_NONE = (0,) * len(PARTS)


class Edge:
    """Where a part begins. It lasts until the next edge."""

    __slots__ = ("mark", "part")

    def __init__(self, mark: Mark, part: str) -> None:
        self.mark, self.part = mark, part


class PartTimes:
    def __init__(self, start: Mark, part: str) -> None:
        self.edges = [Edge(start, part)]
        # The rest is what the edges that have been read add up to.
        self.stretches: list[Interval] = []  # with detail, each but those of `OTHER`
        self.paused_host_ns = 0
        self._sums_ns: dict[str, int] = {}
        self._unknown: set[str] = set()

    def pause_since(self, first: Edge | None) -> None:
        """For time that turns out to have been another iteration's."""
        if first is not None and first in self.edges:
            for edge in self.edges[self.edges.index(first) :]:
                edge.part = PAUSED

    def add_up(self, detailed: bool) -> None:
        edges, count = self.edges, 0
        while count + 1 < len(edges) and edges[count].mark.is_read() and edges[count + 1].mark.is_read():
            edge, end = edges[count], edges[count + 1].mark
            start_ns, end_ns = edge.mark.on_device(), end.on_device()
            if start_ns is None or end_ns is None:
                self._unknown.add(edge.part)
            else:
                self._sums_ns[edge.part] = self._sums_ns.get(edge.part, 0) + end_ns - start_ns
            if edge.part is PAUSED:
                self.paused_host_ns += end.host_ns - edge.mark.host_ns
            if detailed and edge.part is not OTHER and len(self.stretches) < MAX_INTERVALS:
                self.stretches.append(Interval(PART, edge.part, None, edge.mark))
                self.stretches[-1].end = end
            count += 1
        del edges[:count]

    @property
    def paused_ns(self) -> int | None:
        return None if PAUSED in self._unknown else self._sums_ns.get(PAUSED, 0)

    def totals_ns(self) -> tuple[int, ...] | None:
        """None if any is unknown, or if marks on different streams have come out of order."""
        if self._unknown or min(self._sums_ns.values(), default=0) < 0:
            return None
        return tuple([self._sums_ns.get(part, 0) for part in PARTS])

    def on_the_host(self, end_ns: int) -> tuple[int, ...] | None:
        """The totals until then, by the host's clock. None if the iteration has held another, or has had many edges."""
        edges = self.edges
        if self._sums_ns:
            return None
        if len(edges) == 1 and edges[0].part is OTHER:
            return _NONE
        totals_ns = list(_NONE)
        for edge in reversed(edges):
            if edge.part is PAUSED:
                return None
            if edge.part is not OTHER:
                totals_ns[PARTS.index(edge.part)] += end_ns - edge.mark.host_ns
            end_ns = edge.mark.host_ns
        return tuple(totals_ns)
