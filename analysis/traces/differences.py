"""How the kernels of one rank differ from its peers', and those of one job from another's."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import Callable

from rankprof.analysis.kernel_report import KernelChange, KernelComparison, KernelStraggler, RankKernels

_LEAST_EXCESS = 0.1  # of the peers' computing, or of all their time outside communication
_LEAST_SHARE = 0.02  # of the trace's length
_LEAST_KERNEL_SHARE = 0.001  # of the time in all kernels, for one kernel's change to be listed

Side = dict[str, tuple[float, float]]  # time and calls, by kernel
Scaled = Sequence[tuple[RankKernels, float]]  # each rank with the factor that brings it to a common number of steps


def _side(ranks: Scaled, middle: Callable[[Iterable[float]], float]) -> Side:
    own = [{each.name: (each.ns * scale, each.calls * scale) for each in rank.kernels} for rank, scale in ranks]
    pairs = ((name, [each.get(name, (0, 0)) for each in own]) for name in set().union(*own))
    return {name: (middle(ns for ns, _ in values), middle(calls for _, calls in values)) for name, values in pairs}


def _changes(base: Side, new: Side) -> list[KernelChange]:
    pairs = ((name, base.get(name, (0, 0)), new.get(name, (0, 0))) for name in base.keys() | new.keys())
    changes = (KernelChange(name, old[0], now[0], old[1], now[1]) for name, old, now in pairs if old[1] or now[1])
    return sorted(changes, key=lambda each: (-abs(each.new_ns - each.base_ns), each.name))


def _waiting_ns(rank: RankKernels) -> int:
    return (
        rank.time.exposed_ns if rank.time else sum(each.ns for each in rank.kernels if each.name in rank.communication)
    )


def straggler_of(ranks: Sequence[RankKernels]) -> KernelStraggler | None:
    """The rank that spends longest outside communication, if the others make up for that by waiting."""
    ranks = [each for each in ranks if each.work_ns is not None and each.is_whole]
    if len(ranks) < 2 or len({(each.time is None, not each.steps) for each in ranks}) > 1:
        return None
    communicates = all(each.communication for each in ranks)

    def own_ns(rank: RankKernels) -> int:
        return rank.time.span_ns - rank.time.exposed_ns if communicates and rank.time else rank.work_ns or 0

    slowest = max(ranks, key=lambda each: own_ns(each) / (each.steps or 1))
    peers = [(each, (slowest.steps or 1) / (each.steps or 1)) for each in ranks if each is not slowest]

    def excess(figure: Callable[[RankKernels], float]) -> float:
        return figure(slowest) - statistics.median(figure(each) * scale for each, scale in peers)

    more_ns, computing_ns = excess(own_ns), excess(lambda each: each.work_ns or 0)
    idle_ns = excess(lambda each: each.time.idle_ns if each.time else 0) if slowest.time else None
    waiting_ns = excess(_waiting_ns) if communicates else None
    stands_out = more_ns > _LEAST_EXCESS * (own_ns(slowest) - more_ns) or computing_ns > _LEAST_EXCESS * (
        (slowest.work_ns or 0) - computing_ns
    )
    matters = more_ns > _LEAST_SHARE * (slowest.time.span_ns if slowest.time else own_ns(slowest))
    if not (stands_out and matters) or (waiting_ns is not None and -waiting_ns < more_ns / 2):
        return None
    changes = _changes(_side(peers, statistics.median), _side([(slowest, 1)], statistics.median))
    least_ns = _LEAST_KERNEL_SHARE * (slowest.work_ns or 0)
    longer = [each for each in changes if each.new_ns - each.base_ns > least_ns]
    kernels = [each for each in longer if each.name not in slowest.communication]
    return KernelStraggler(slowest.rank, computing_ns, idle_ns, waiting_ns, kernels)


def compare_kernels(
    base: Sequence[RankKernels], new: Sequence[RankKernels], threshold: float
) -> KernelComparison | None:
    """Means over the ranks that both have, and over steps if all mark them. Truncated traces are left out.

    None if only some have kernels.
    """
    base, new = ([each for each in side if each.is_whole] for side in (base, new))
    if not base or not new or len({each.time is None for each in (*base, *new)}) > 1:
        return None
    if common := {each.rank for each in base} & {each.rank for each in new}:  # a pipeline's stages run other kernels
        base, new = ([each for each in side if each.rank in common] for side in (base, new))
    by_step = all(each.steps for each in (*base, *new))
    sides = [[(each, 1 / each.steps if by_step else 1.0) for each in ranks] for ranks in (base, new)]
    before, after = (_side(side, statistics.fmean) for side in sides)
    least_ns = _LEAST_KERNEL_SHARE * sum(ns for ns, _ in before.values())
    changes = [
        each
        for each in _changes(before, after)
        if abs(each.new_calls - each.base_calls) > threshold * each.base_calls
        or each.kind != "changed"
        or abs(each.new_ns - each.base_ns) > max(threshold * each.base_ns, least_ns)
    ]
    totals = []
    if base[0].time is not None:
        fields = {
            "span": "span_ns",
            "computing": "computing_ns",
            "exposed communication": "exposed_ns",
            "idle": "idle_ns",
        }
        for name, field in fields.items():
            old, now = (statistics.fmean(getattr(each.time, field) * scale for each, scale in side) for side in sides)
            totals.append(KernelChange(name, old, now, 1, 1))
    return KernelComparison("step" if by_step else "trace", "kernels" if totals else "operators", totals, changes)
