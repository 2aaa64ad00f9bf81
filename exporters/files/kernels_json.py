"""The keys about kernels in the commands' `--json`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rankprof.analysis.kernel_report import DeviceTime, KernelChange, KernelComparison, Kernels, RankKernels, Total

MOST_LISTED = 50
_TIME_KEYS = "span_ms", "computing_ms", "exposed_communication_ms", "copying_ms", "idle_ms", "overlapped_ms"


def _ms(ns: float | None) -> float | None:
    return None if ns is None else round(ns / 1e6, 6)


def _totals(totals: Sequence[Total]) -> list[dict[str, Any]]:
    return [{"name": each.name, "total_ms": _ms(each.ns), "count": each.calls} for each in totals[:MOST_LISTED]]


def _rank(rank: RankKernels) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "path": rank.path,
        "steps": rank.steps or None,
        **dict(zip(_TIME_KEYS, map(_ms, rank.time or [None] * len(DeviceTime._fields)))),
        "idle_by_cause_ms": {cause: _ms(ns) for cause, ns in rank.idle_causes_ns.items()},
        "idle_before": _totals(rank.idle_before),
        "top_of": "kernels" if rank.time else "operators",
        "top": _totals(rank.kernels),
        "by_category": _totals(rank.categories),
        "by_operator": _totals(rank.operators),
        "by_module": _totals(rank.modules),
        "by_range": _totals(rank.ranges),
        "matrices": [
            {
                "name": each.name,
                "dtype": each.dtype,
                **dict(zip(("batch", "m", "n", "k"), each.dims)),
                "total_ms": _ms(each.ns),
                "count": each.calls,
                "flops_per_s": each.flops_per_s,
            }
            for each in rank.matrices[:MOST_LISTED]
        ],
        "collectives": [
            {
                **{key: value for key, value in each._asdict().items() if key not in ("ns", "calls")},
                "total_ms": _ms(each.ns),
                "count": each.calls,
            }
            for each in rank.collectives
        ],
        "peak_bytes": rank.peak_bytes,
    }


def _change(change: KernelChange) -> dict[str, Any]:
    times = {"base_ms": _ms(change.base_ns), "new_ms": _ms(change.new_ns)}
    return {
        "name": change.name,
        "change": change.kind,
        **times,
        "base_count": change.base_calls,
        "new_count": change.new_calls,
    }


def kernel_keys(kernels: Kernels | None) -> dict[str, Any]:
    straggler = kernels and kernels.straggler
    return {
        "kernels": [] if kernels is None else list(map(_rank, kernels.ranks)),
        "kernel_straggler": straggler
        and {
            "rank": straggler.rank,
            **{f"more_{name}_ms": _ms(getattr(straggler, f"{name}_ns")) for name in ("computing", "idle", "waiting")},
            "kernels": list(map(_change, straggler.kernels[:MOST_LISTED])),
        },
    }


def comparison_keys(comparison: KernelComparison | None) -> dict[str, Any]:
    if comparison is None:
        return {"kernels": None}
    totals = {each.name: {"base_ms": _ms(each.base_ns), "new_ms": _ms(each.new_ns)} for each in comparison.totals}
    changes = list(map(_change, comparison.changes))
    return {"kernels": {"per": comparison.unit, "of": comparison.of, "totals": totals, "changes": changes}}
