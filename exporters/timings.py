"""`timings_pp<pp>_world<world>_summary.txt`: the slowest rank's time for each iteration."""

from __future__ import annotations

from typing import Any

from rankprof.analysis.results import Results
from rankprof.text import one_line


def render(results: Results) -> dict[str, str]:
    phases = [phase for phase in results.phases if phase.slowest_ns]
    if not phases:
        return {}
    sizes = {"world_size": results.run.world_size, "pp_size": results.pp_size}
    meta = results.run.given_meta or results.run.meta
    facts = {**sizes, **{key: value for key, value in meta.items() if key not in sizes}}
    lines = [
        "# " + one_line(" ".join(f"{key}={_value(value)}" for key, value in facts.items())),
        "# 'slow' = max over ranks per iter "
        + _method(sum(phase.gated for phase in phases), sum(len(phase.slowest_ns) for phase in phases)),
        "# per-rank/per-GPU detail: open the .nsys-rep in nsys-ui (Timeline view)",
    ]
    for phase in phases:
        times = phase.slowest_ns.values()
        rows: list[tuple[str, float]] = [(f"iter_{place}", ns) for place, ns in phase.slowest_ns.items()]
        rows += ("mean", sum(times) / len(times)), ("min", min(times)), ("max", max(times))
        lines += "", f"[{one_line(phase.name)}] slowest-rank per iter (ms):"
        lines += (f"  {name}\t{ns / 1e6:.4f}" for name, ns in rows)
    return {f"timings_pp{results.pp_size}_world{results.run.world_size}_summary.txt": "\n".join(lines) + "\n"}


def _method(gated: int, iterations: int) -> str:
    if gated == iterations:
        return "(true wall-clock; barriers gate to slowest)"
    if gated:
        return f"(each rank's own time; ranks ran freely in {iterations - gated} of {iterations} iters)"
    return "(each rank's own time; ranks ran freely)"


def _value(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(map(_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_value(item)}" for key, item in value.items()) + "}"
    return str(value)
