"""`timings_pp<pp>_world<world>_summary.txt`: the slowest rank's time for each iteration."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any

from rankprof.analysis.results import Results
from rankprof.analysis.timings import PhaseTimings, main_phase
from rankprof.text import one_line

_ROWS_AT_ONCE = 1000


def render(results: Results) -> dict[str, Iterator[str]]:
    """A file has one dtype, so phases that ran in another than the main one go to a subfolder, as in the source."""
    run, phases = results.run, [phase for phase in results.phases if phase.slowest_ns]
    main = main_phase(phases)
    if main is None:
        return {}
    main_dtype = _dtype(results, main) or run.meta.get("dtype")
    by_dtype: dict[str | None, list[PhaseTimings]] = collections.defaultdict(list)
    for phase in phases:
        dtype = _dtype(results, phase)
        by_dtype[None if run.given_meta or dtype == main_dtype else dtype].append(phase)
    name, files = f"timings_pp{results.pp_size}_world{run.world_size}_summary.txt", {}
    for dtype, own in by_dtype.items():
        detected = {**run.meta, "dtype": dtype or main_dtype} if dtype or main_dtype else run.meta
        files[name if dtype is None else f"{dtype}/{name}"] = _text(results, own, run.given_meta or detected)
    return files


def _dtype(results: Results, phase: PhaseTimings) -> str | None:
    dtype = results.run.phase_facts.get(phase.name, {}).get("dtype")
    return dtype if isinstance(dtype, str) and re.fullmatch(r"\w{1,30}", dtype) else None


def _text(results: Results, phases: list[PhaseTimings], meta: dict[str, Any]) -> Iterator[str]:
    """In pieces, since a long run has millions of rows."""
    sizes = {"world_size": results.run.world_size, "pp_size": results.pp_size}
    facts = {**sizes, **{key: value for key, value in meta.items() if key not in sizes}}
    method = _method(sum(phase.sums.gated for phase in phases), sum(phase.sums.timed for phase in phases))
    yield "# " + one_line(" ".join(f"{key}={_value(value)}" for key, value in facts.items())) + "\n"
    yield f"# 'slow' = max over ranks per iter {method}\n"
    yield "# per-rank/per-GPU detail: open the .nsys-rep in nsys-ui (Timeline view)\n"
    # A benchmark that is repeated under one name gets a numbered phase. Alone in its file, it needs no number.
    given = [str(results.run.phase_facts.get(phase.name, {}).get("name", phase.name)) for phase in phases]
    for phase, name in zip(phases, given):
        yield f"\n[{one_line(name if given.count(name) == 1 else phase.name)}] slowest-rank per iter (ms):\n"
        times, sums = phase.slowest_ns, phase.sums
        for start in range(0, len(times), _ROWS_AT_ONCE):
            rows = zip(phase.places[start : start + _ROWS_AT_ONCE], times[start : start + _ROWS_AT_ONCE])
            yield "".join([f"  iter_{place}\t{ns / 1e6:.4f}\n" for place, ns in rows])
        for figure, ns in (("mean", sums.slowest_ns / sums.timed), ("min", sums.min_ns), ("max", sums.max_ns)):
            yield f"  {figure}\t{ns / 1e6:.4f}\n"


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
