"""Moments and intervals, on the host and on the device."""

from __future__ import annotations

from typing import Any

from rankprof.schema import OTHER

MAX_INTERVALS = 200_000  # in one iteration


class Mark:
    """A moment on the host, and on the device if it has an event or borrows another mark's."""

    __slots__ = ("borrowed", "device_ns", "event", "host_ns", "part", "stream")

    def __init__(self, host_ns: int, device_ns: int | None = None) -> None:
        self.host_ns = host_ns
        self.device_ns = device_ns
        self.event: Any = None
        self.stream: int | None = None
        self.borrowed: Mark | None = None
        self.part = OTHER  # the part that begins here, if the mark is an edge between parts

    def is_read(self) -> bool:
        source = self.borrowed or self
        return source.event is None or source.device_ns is not None

    def is_passed(self) -> bool:
        """Whether the device has come this far. Any thread may ask, but never during a graph capture."""
        event = (self.borrowed or self).event
        return event is None or bool(event.query())

    def on_device(self) -> int | None:
        return self.borrowed.device_ns if self.device_ns is None and self.borrowed is not None else self.device_ns


class AssumedStart(Mark):
    """The start of a ring loop that we saw only from its first transfer on.

    If the first step computes far less than the second, its block was computed earlier, so its start is unknown.
    A causal ring's first block is about half of a whole one.
    """

    __slots__ = ("computations",)

    def __init__(self, first_transfer: Mark) -> None:
        super().__init__(first_transfer.host_ns)
        self.borrowed, self.stream = first_transfer, first_transfer.stream
        self.computations: list[list[Interval]] = []  # of the first two steps

    def on_device(self) -> int | None:
        first_ns, *second_ns = (max(map(Interval.device_ns, step), default=0) for step in self.computations)
        return self.borrowed.on_device() if self.borrowed and first_ns >= 0.4 * sum(second_ns) else None


def device_ns_between(start: Mark, end: Mark | None) -> int | None:
    start_ns, end_ns = start.on_device(), None if end is None else end.on_device()
    return None if start_ns is None or end_ns is None or end_ns < start_ns else end_ns - start_ns


class Interval:
    __slots__ = (
        "discarded",
        "end",
        "ended_by",
        "extra",
        "kind",
        "name",
        "parent",
        "start",
        "transfer",
        "unless_shorter_than",
    )

    def __init__(self, kind: str, name: str, parent: Interval | None, start: Mark) -> None:
        self.kind, self.name, self.parent, self.start = kind, name, parent, start
        self.end: Mark | None = None
        self.transfer: Interval | None = None
        # A wait whose end is also this transfer's, if it turns out that the stream was held there.
        self.ended_by: Interval | None = None
        self.extra: dict[str, Any] | None = None  # further fields of its row
        self.discarded = False  # if so, the intervals under it are discarded too
        self.unless_shorter_than: list[Interval] | None = None  # it is kept only if it outlasts these together

    def device_ns(self) -> int:
        return device_ns_between(self.start, self.end) or 0
