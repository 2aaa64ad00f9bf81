"""All that is said about kernel traces, as plain values. None always means that a value is not known."""

from __future__ import annotations

from typing import NamedTuple, Union

Cell = Union[str, int, float, None]
Row = dict[str, Cell]


class Total(NamedTuple):
    name: str
    ns: int
    calls: int


class DeviceTime(NamedTuple):
    """From the first event on the device to the last. All but the span and the overlap sum to the span."""

    span_ns: int
    computing_ns: int
    exposed_ns: int  # communication, with no computing beside it
    copying_ns: int  # copies and fills, with nothing else beside them
    idle_ns: int
    overlapped_ns: int  # the part of computing that communication runs beside


class MatrixRate(NamedTuple):
    name: str
    dtype: str | None
    dims: tuple[int, int, int, int]  # batch, m, n, k
    ns: int
    calls: int

    @property
    def flops_per_s(self) -> float:
        batch, m, n, k = self.dims
        return 2e9 * batch * m * n * k * self.calls / self.ns


class CollectiveRate(NamedTuple):
    """The calls of one operation with one group and size. Their time includes the wait for late ranks."""

    operation: str
    group: str | None
    size_bytes: int | None  # of this rank's input in one call
    ns: int
    calls: int
    bytes_per_s: float | None
    bus_bytes_per_s: float | None  # scaled by the group's size, to compare with a link's speed
    link_bytes_per_s: float | None  # while data moved, as the vendor's profiler measured it


class RankKernels(NamedTuple):
    """One rank's trace. Each list has its costliest item first."""

    rank: int
    path: str
    steps: int  # 0 if none is marked
    time: DeviceTime | None  # None if the trace has no kernels. The lists then have the host's operators
    work_ns: int | None  # in kernels other than communication; in a job on the CPU, in operators
    idle_causes_ns: dict[str, int]
    idle_before: list[Total]  # idle time, by the operator whose kernel ended it
    kernels: list[Total]
    communication: frozenset[str]  # the names among those that communicate
    categories: list[Total]
    operators: list[Total]
    modules: list[Total]
    ranges: list[Total]  # the user's annotations, and our parts and spans
    matrices: list[MatrixRate]
    collectives: list[CollectiveRate]
    peak_bytes: int | None
    is_whole: bool = True  # False if its file is cut short, so that it cannot be compared with another


class KernelChange(NamedTuple):
    """One kernel on two sides: in two traces, or on a straggler's peers and on the straggler."""

    name: str
    base_ns: float
    new_ns: float
    base_calls: float
    new_calls: float

    @property
    def kind(self) -> str:
        return "came" if not self.base_calls else "went" if not self.new_calls else "changed"


class KernelStraggler(NamedTuple):
    """Its times are beyond the median of the other ranks, over its whole trace."""

    rank: int
    computing_ns: float
    idle_ns: float | None
    waiting_ns: float | None  # negative, as it waits less
    kernels: list[KernelChange]


class Kernels(NamedTuple):
    ranks: list[RankKernels]
    straggler: KernelStraggler | None


class KernelComparison(NamedTuple):
    unit: str  # what each time is for: a `step`, or the whole `trace`
    of: str  # `kernels`, or `operators` where the traces have none
    totals: list[KernelChange]
    changes: list[KernelChange]


class RankTables(NamedTuple):
    """One rank's rows of LM-SimBench's tables, by that dataset's column names."""

    rank: int
    step: Row | None
    operators: list[Row]
    collectives: list[Row]
    matrices: list[Row]
    peak_bytes: int | None


class KernelSlice(NamedTuple):
    """A kernel on a run's timeline."""

    rank: int
    track: str
    start_ns: int
    end_ns: int
    name: str
