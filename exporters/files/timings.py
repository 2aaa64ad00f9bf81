"""`timings_pp<pp>_world<world>_summary.txt`: the slowest rank's time for each iteration."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from rankprof.analysis.report import Phase, Report
from rankprof.text import one_line

_ROWS_AT_ONCE = 1000


def render(report: Report) -> dict[str, Iterator[str]]:
    """A file has one dtype, so phases that ran in another than the main one go to a subfolder, as in the source."""
    phases = [phase for phase in report.phases if phase.slowest is not None and not phase.unheard]
    main_dtype = next(
        (phase.dtype for phase in (report.main, *phases) if phase and phase in phases), None
    ) or report.meta.get("dtype")
    by_dtype: dict[str | None, list[Phase]] = collections.defaultdict(list)
    for phase in phases:
        by_dtype[None if report.meta_is_given or phase.dtype == main_dtype else phase.dtype].append(phase)
    name, files = f"timings_pp{report.pp_size}_world{report.world_size}_summary.txt", {}
    for dtype, own in by_dtype.items():
        detected = {"dtype": dtype or main_dtype} if (dtype or main_dtype) and not report.meta_is_given else {}
        files[name if dtype is None else f"{dtype}/{name}"] = _text(report, own, {**report.meta, **detected})
    return files


def notes(report: Report) -> list[str]:
    return [f"the phases that ran in another dtype are in {name}" for name in render(report) if "/" in name]


def _text(report: Report, phases: list[Phase], meta: dict[str, Any]) -> Iterator[str]:
    """In pieces, since a long run has millions of rows."""
    sizes = {"world_size": report.world_size, "pp_size": report.pp_size}
    facts = {**sizes, **{key: value for key, value in meta.items() if key not in sizes}}
    method = _method(sum(phase.gated for phase in phases), sum(phase.iterations for phase in phases))
    yield "# " + one_line(" ".join(f"{key}={_value(value)}" for key, value in facts.items())) + "\n"
    yield f"# 'slow' = max over ranks per iter {method}\n"
    yield "# per-rank/per-GPU detail: open the .nsys-rep in nsys-ui (Timeline view)\n"
    # A benchmark that is repeated under one name gets a numbered phase. Alone in its file, it needs no number.
    given = [phase.given_name for phase in phases]
    for phase, name in zip(phases, given):
        yield f"\n[{one_line(name if given.count(name) == 1 else phase.name)}] slowest-rank per iter (ms):\n"
        slowest = phase.slowest
        assert slowest is not None
        for part in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, phase.iterations, _ROWS_AT_ONCE)):
            rows = zip(slowest.places[part], slowest.times_ns[part])
            yield "".join([f"  iter_{place}\t{ns / 1e6:.4f}\n" for place, ns in rows])
        for figure, ns in (("mean", slowest.mean_ns), ("min", slowest.min_ns), ("max", slowest.max_ns)):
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
