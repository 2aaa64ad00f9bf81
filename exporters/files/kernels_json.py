"""The keys about kernels in the commands' `--json`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import overload

from rankprof.analysis.kernel_report import (
    CollectiveRate,
    KernelChange,
    KernelComparison,
    Kernels,
    KernelStraggler,
    MatrixRate,
    RankKernels,
    Total,
)
from rankprof.exporters.json_types import kernels as keys

MOST_LISTED = 50


@overload
def _ms(ns: float) -> float: ...
@overload
def _ms(ns: None) -> None: ...
def _ms(ns: float | None) -> float | None:
    return None if ns is None else round(ns / 1e6, 6)


def _totals(totals: Sequence[Total]) -> list[keys.KernelTotal]:
    return [{"name": each.name, "total_ms": _ms(each.ns), "count": each.calls} for each in totals[:MOST_LISTED]]


def _matrix(matrix: MatrixRate) -> keys.Matrix:
    batch, m, n, k = matrix.dims
    return {
        "name": matrix.name,
        "dtype": matrix.dtype,
        "batch": batch,
        "m": m,
        "n": n,
        "k": k,
        "total_ms": _ms(matrix.ns),
        "count": matrix.calls,
        "flops_per_s": matrix.flops_per_s,
    }


def _collective(collective: CollectiveRate) -> keys.Collective:
    return {
        "operation": collective.operation,
        "group": collective.group,
        "size_bytes": collective.size_bytes,
        "bytes_per_s": collective.bytes_per_s,
        "bus_bytes_per_s": collective.bus_bytes_per_s,
        "link_bytes_per_s": collective.link_bytes_per_s,
        "total_ms": _ms(collective.ns),
        "count": collective.calls,
    }


def _rank(rank: RankKernels) -> keys.RankTrace:
    time = rank.time
    return {
        "rank": rank.rank,
        "path": rank.path,
        "steps": rank.steps or None,
        "span_ms": _ms(time and time.span_ns),
        "computing_ms": _ms(time and time.computing_ns),
        "exposed_communication_ms": _ms(time and time.exposed_ns),
        "copying_ms": _ms(time and time.copying_ns),
        "idle_ms": _ms(time and time.idle_ns),
        "overlapped_ms": _ms(time and time.overlapped_ns),
        "idle_by_cause_ms": {cause: _ms(ns) for cause, ns in rank.idle_causes_ns.items()},
        "idle_before": _totals(rank.idle_before),
        "top_of": "kernels" if time else "operators",
        "top": _totals(rank.kernels),
        "by_category": _totals(rank.categories),
        "by_operator": _totals(rank.operators),
        "by_module": _totals(rank.modules),
        "by_range": _totals(rank.ranges),
        "matrices": list(map(_matrix, rank.matrices[:MOST_LISTED])),
        "collectives": list(map(_collective, rank.collectives)),
        "peak_bytes": rank.peak_bytes,
    }


def _times(change: KernelChange) -> keys.TwoTimes:
    return {"base_ms": _ms(change.base_ns), "new_ms": _ms(change.new_ns)}


def _change(change: KernelChange) -> keys.KernelChange:
    return {
        "name": change.name,
        "change": change.kind,
        **_times(change),
        "base_count": change.base_calls,
        "new_count": change.new_calls,
    }


def _straggler(straggler: KernelStraggler) -> keys.KernelStraggler:
    return {
        "rank": straggler.rank,
        "more_computing_ms": _ms(straggler.computing_ns),
        "more_idle_ms": _ms(straggler.idle_ns),
        "more_waiting_ms": _ms(straggler.waiting_ns),
        "kernels": list(map(_change, straggler.kernels[:MOST_LISTED])),
    }


def kernel_keys(kernels: Kernels | None) -> keys.KernelKeys:
    straggler = kernels and kernels.straggler
    return {
        "kernels": [] if kernels is None else list(map(_rank, kernels.ranks)),
        "kernel_straggler": straggler and _straggler(straggler),
    }


def kernel_comparison(comparison: KernelComparison) -> keys.KernelComparison:
    return {
        "per": comparison.unit,
        "of": comparison.of,
        "totals": {each.name: _times(each) for each in comparison.totals},
        "changes": list(map(_change, comparison.changes)),
    }
