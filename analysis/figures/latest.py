"""One iteration's figures, flat, for trackers."""

from __future__ import annotations

from rankprof.analysis.tables.iterations import parts_of, without_estimates
from rankprof.schema import OTHER, USUAL_PARTS, Iteration


def figures_of(iteration: Iteration, waiting_ns: int | None, loads_data: bool) -> dict[str, float]:
    iteration = without_estimates(iteration)
    seconds, parts_ns = (iteration.device_ns or 0) / 1e9, parts_of(iteration, loads_data)
    figures = {
        "iteration": iteration.number,
        "iteration_ms": seconds * 1e3,
        **{f"{part}_ms": ns / 1e6 for part, ns in parts_ns.items() if ns or part in (*USUAL_PARTS, OTHER)},
        "waiting_ms": None if waiting_ns is None else waiting_ns / 1e6,
        "tokens_per_s": None if iteration.tokens is None or not seconds else iteration.tokens / seconds,
        "flops_per_s": None if iteration.flops is None or not seconds else iteration.flops / seconds,
        "peak_bytes": iteration.peak_bytes,
        "allocated_bytes": iteration.allocated_bytes,
        "reserved_bytes": iteration.reserved_bytes,
    }
    return {name: value for name, value in figures.items() if value is not None}
