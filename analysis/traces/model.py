"""One rank's trace, whichever profiler wrote it. Readers fill in a `Draft`, and all analysis reads a `Trace`."""

from __future__ import annotations

import re
from array import array
from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.kernel_report import Row
from rankprof.schema import RANGE_PREFIX

COMPUTE, COMMUNICATION, COPY = range(3)  # what a kernel does
OPERATOR, MODULE, ANNOTATION, STEP, LOADER, SYNC, COLLECTIVE_CALL = range(7)  # what a range on the host is
UNKNOWN = -1

STEP_NAME = re.compile(r"(?:ProfilerStep ?#|.+_iter_)(\d{1,15})")
_COLLECTIVE_CALL = re.compile(r"(?:nccl|gloo|hccl|ucc):(?!:)")
_MODULE_PREFIX = "nn.Module: "

Key = TypeVar("Key", bound=Hashable)
Shape = tuple[int, ...]


class TraceError(Exception):
    """Its message is one line that names the file and the cause."""


class Numbering(dict[Key, int], Generic[Key]):
    """Numbers its keys from 0, as they are first asked for."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number


class Label(NamedTuple):
    name: str
    kind: int
    type: str | None = None  # the vendor's name for the operator
    core: str | None = None


class Product(NamedTuple):
    """The operands of a matrix product."""

    a: Shape
    b: Shape
    c: Shape
    dtype: str | None
    dims: tuple[int, int, int, int] | None  # batch, m, n, k


class Collective(NamedTuple):
    operation: str | None = None
    group: str | None = None
    group_size: int | None = None
    size_bytes: int | None = None  # of this rank's input, or of what it receives from one peer


class Ranges(NamedTuple):
    """Intervals on the host, as columns."""

    start_ns: Array
    end_ns: Array
    thread: Array
    name: Array  # a place in the trace's `names`
    kind: Array


class Events(NamedTuple):
    """Kernels, copies and fills on the device, as columns."""

    start_ns: Array
    end_ns: Array
    label: Array
    stream: Array
    launch_ns: Array  # these three are UNKNOWN where the trace does not say
    thread: Array
    step: Array


class Notes:
    """What a trace has beside its columns."""

    def __init__(self) -> None:
        self.rank: int | None = None
        self.world_size: int | None = None
        self.base_ns = 0  # the Unix time from which its times count
        self.peak_bytes: int | None = None
        self.products: dict[int, Product] = {}  # by event
        self.counters: dict[int, Row] = {}  # by event: the vendor's own columns for a matrix kernel
        self.collectives: dict[int, Collective] = {}  # by event
        self.called_products: dict[int, Product] = {}  # by range
        self.called_collectives: dict[int, Collective] = {}  # by range
        self.links: list[Row] = []  # the vendor's account of each collective, in the columns of `comm_time.csv`
        self.idle_edges_ns: tuple[int, int] | None = None  # the first and last moments that the vendor calls idle
        self.vendor_computing_ns: float | None = None
        self.is_whole = True
        self.warnings: list[str] = []


class Trace(NamedTuple):
    events: Events
    labels: list[Label]
    streams: list[Hashable]
    ranges: Ranges
    names: list[str]
    notes: Notes


class Draft:
    def __init__(self) -> None:
        self.notes = Notes()
        self.threads: Numbering[Hashable] = Numbering()
        self._labels: Numbering[Label] = Numbering()
        self._streams: Numbering[Hashable] = Numbering()
        self._names: Numbering[str] = Numbering()
        self._kinds: dict[tuple[str, int], tuple[int, int]] = {}
        self._events, self._ranges, self._launches = array("q"), array("q"), array("q")

    def add_event(
        self, label: Label, start_ns: int, end_ns: int, stream: Hashable, launch: int = UNKNOWN, step: int = UNKNOWN
    ) -> int:
        """`launch` is the id that `add_launch` is given, before or after. Returns the event's place."""
        self._events.fromlist([start_ns, end_ns, self._labels[label], self._streams[stream], launch, step])
        return len(self._events) // 6 - 1

    def add_launch(self, launch: int, at_ns: int, thread: Hashable) -> None:
        self._launches.fromlist([launch, at_ns, self.threads[thread]])

    def add_range(self, name: str, kind: int, start_ns: int, end_ns: int, thread: Hashable) -> int:
        """Profilers file steps and annotations under various categories, so the name can overrule the kind."""
        known = self._kinds.get((name, kind))
        if known is None:
            bare = name.removeprefix(RANGE_PREFIX)
            own_kind = kind_of(bare, kind if bare == name else ANNOTATION)
            known = self._kinds[name, kind] = self._names[bare.removeprefix(_MODULE_PREFIX)], own_kind
        self._ranges.fromlist([start_ns, end_ns, self.threads[thread], *known])
        return len(self._ranges) // 5 - 1

    def finish(self) -> Trace:
        start_ns, end_ns, label, stream, launch, step = _columns(self._events, 6)
        ids, at_ns, thread = _columns(self._launches, 3)
        launch_ns, launcher = np.full((2, len(launch)), UNKNOWN)
        if len(ids):
            order = np.argsort(ids, kind="stable")
            found = order[np.minimum(np.searchsorted(ids[order], launch), len(ids) - 1)]
            known = (ids[found] == launch) & (launch != UNKNOWN)
            launch_ns[known], launcher[known] = at_ns[found[known]], thread[found[known]]
        events = Events(start_ns, np.maximum(start_ns, end_ns), label, stream, launch_ns, launcher, step)
        ranges = Ranges(*_columns(self._ranges, 5))
        return Trace(events, list(self._labels), list(self._streams), ranges, list(self._names), self.notes)


def _columns(values: array[int], width: int) -> Array:
    return np.frombuffer(values, np.int64).reshape(-1, width).T


def kind_of(name: str, given: int) -> int:
    if name.startswith(_MODULE_PREFIX):
        return MODULE
    if STEP_NAME.fullmatch(name):
        return STEP
    if name.startswith("enumerate(DataLoader)") or name == "data":
        return LOADER
    if _COLLECTIVE_CALL.match(name):
        return COLLECTIVE_CALL
    return ANNOTATION if given == OPERATOR and "#" in name else given


def ns_of(microseconds: float | str) -> int:
    """A float cannot hold a Unix time to the nanosecond, so the whole microseconds are kept apart."""
    if isinstance(microseconds, str):
        whole, _, fraction = microseconds.strip().partition(".")
        if whole.isdigit() and (fraction.isdigit() or not fraction):
            return int(whole) * 1000 + int((fraction + "000")[:3])
        microseconds = float(microseconds)
    return int(microseconds // 1) * 1000 + round(microseconds % 1 * 1000)


def whole_number(value: object) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        return int(value)
    return value if type(value) is int and 0 <= value < 2**63 else None
