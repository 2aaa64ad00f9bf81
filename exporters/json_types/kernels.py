"""The keys about kernel traces."""

from typing import Annotated, Optional, TypedDict

from rankprof.exporters.json_types.common import about


class Cost(TypedDict):
    total_ms: Annotated[float, about("Its time in the whole trace, in ms.")]
    count: Annotated[int, about("How many times it occurs in the trace.")]


class Named(TypedDict):
    name: Annotated[str, about("Its name in the trace.")]


class KernelTotal(Named, Cost):
    """One kernel, category, operator, module or range. A list has its 50 costliest items, in that order."""


class MatrixShape(Named):
    dtype: Annotated[Optional[str], about("The type of the operands' elements.")]
    batch: Annotated[int, about("The number of products in one call.")]
    m: Annotated[int, about("The number of rows in the result.")]
    n: Annotated[int, about("The number of columns in the result.")]
    k: Annotated[int, about("The length of the dimension that is summed over.")]


class Matrix(MatrixShape, Cost):
    """The matrix products of one shape."""

    flops_per_s: Annotated[float, about("The rate that they reached, in FLOP/s.")]


class Collective(Cost):
    """The calls of one operation with one group and size. Their time includes the wait for late ranks."""

    operation: Annotated[str, about("The operation's name.")]
    group: Annotated[Optional[str], about("The process group.")]
    size_bytes: Annotated[Optional[int], about("The size of this rank's input to one call, in bytes.")]
    bytes_per_s: Annotated[Optional[float], about("That size over a call's time, in bytes/s.")]
    bus_bytes_per_s: Annotated[Optional[float], about("The bus bandwidth, as nccl-tests defines it, in bytes/s.")]
    link_bytes_per_s: Annotated[Optional[float], about("Ascend's own figure, without the waiting, in bytes/s.")]


class RankTrace(TypedDict):
    """One rank's trace. Times are sums over the whole trace. Without kernels, the device's times are null."""

    rank: Annotated[int, about("The rank.")]
    path: Annotated[str, about("The trace's file or folder.")]
    steps: Annotated[Optional[int], about("The number of steps that the trace marks.")]
    span_ms: Annotated[Optional[float], about("The time from the device's first event to its last, in ms.")]
    computing_ms: Annotated[Optional[float], about("The time in which the device computes, in ms.")]
    exposed_communication_ms: Annotated[Optional[float], about("The time of communication with no computing, in ms.")]
    copying_ms: Annotated[Optional[float], about("The time of copies and fills with nothing beside them, in ms.")]
    idle_ms: Annotated[Optional[float], about("The time in which the device runs nothing, in ms.")]
    overlapped_ms: Annotated[Optional[float], about("The time of computing with communication beside it, in ms.")]
    idle_by_cause_ms: Annotated[dict[str, float], about("Idle time by cause, such as `host` or `queued`, in ms.")]
    idle_before: Annotated[list[KernelTotal], about("Idle time, by the operator whose kernel ended it.")]
    top_of: Annotated[str, about("What `top` lists. Without kernels, it has the host's time.", "kernels", "operators")]
    top: Annotated[list[KernelTotal], about("Time by kernel, or by operator.")]
    by_category: Annotated[list[KernelTotal], about("Time by the kind of kernel.")]
    by_operator: Annotated[list[KernelTotal], about("Kernels' time, by the operator that launched them.")]
    by_module: Annotated[list[KernelTotal], about("Kernels' time, by the module that launched them.")]
    by_range: Annotated[list[KernelTotal], about("Kernels' time, by the annotation, part or span around the launch.")]
    matrices: Annotated[list[Matrix], about("The 50 costliest shapes of matrix product.")]
    collectives: Annotated[list[Collective], about("The collectives, costliest first.")]
    peak_bytes: Annotated[Optional[int], about("The peak of allocated memory in the trace, in bytes.")]


class TwoTimes(TypedDict):
    """A time on both sides of a comparison."""

    base_ms: Annotated[float, about("The time on the base side, in ms.")]
    new_ms: Annotated[float, about("The time on the new side, in ms.")]


class KernelChange(Named, TwoTimes):
    """One kernel on two sides. For a straggler, the base side is its peers' median, and the new side is itself."""

    change: Annotated[str, about("Whether it is only on the new side, the base, or both.", "came", "went", "changed")]
    base_count: Annotated[float, about("The number of its calls on the base side.")]
    new_count: Annotated[float, about("The number of its calls on the new side.")]


class KernelStraggler(TypedDict):
    """The rank that the others wait for. Its times are beyond the median of theirs, over its whole trace."""

    rank: Annotated[int, about("The rank.")]
    more_computing_ms: Annotated[float, about("How much longer it computes, in ms.")]
    more_idle_ms: Annotated[Optional[float], about("How much longer it is idle, in ms.")]
    more_waiting_ms: Annotated[Optional[float], about("How much longer it waits, in ms. This is usually negative.")]
    kernels: Annotated[list[KernelChange], about("Up to 50 kernels in which it takes longer.")]


class KernelKeys(TypedDict):
    kernels: Annotated[list[RankTrace], about("Each rank's kernel trace. A run has them only after a capture.")]
    kernel_straggler: Annotated[Optional[KernelStraggler], about("The straggler in those traces, if there is one.")]


class KernelComparison(TypedDict):
    """What changed between two sets of traces. Times and counts are means over the ranks that both have."""

    per: Annotated[str, about("Whether times and counts are for one step or the whole trace.", "step", "trace")]
    of: Annotated[str, about("What `changes` lists.", "kernels", "operators")]
    totals: Annotated[dict[str, TwoTimes], about("The device's `span`, `computing`, `exposed communication`, `idle`.")]
    changes: Annotated[list[KernelChange], about("What came, went, or changed by more than the threshold.")]
