"""Which of several configs is the fastest that fits, as far as the noise lets us tell."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.comparing.changes import change_of
from rankprof.analysis.predicting.job import Choice
from rankprof.analysis.report import Phase, Report
from rankprof.analysis.wording import listed, size_text, time_text

# Two launches of one job differ by about this share, which their own iterations cannot show.
_MARGIN = 0.02
NOT_RUN = "not_run"  # the status of a config that a budget left out


class ConfigResult(NamedTuple):
    layout: Choice
    status: str
    reason: str
    phase: Phase | None = None  # the main one, if the config ran
    peak_bytes: int | None = None
    reserved_bytes: int | None = None  # what the device must hold

    def measured(self, report: Report) -> ConfigResult:
        ranks, main = report.ranks.values(), report.main
        has_peak = not report.missing_ranks and all(each.has_reached_peak for each in ranks)
        return self._replace(
            phase=main if main is not None and main.step_ns and not main.unheard else None,
            peak_bytes=max(each.peak_bytes or 0 for each in ranks) if has_peak else None,
            reserved_bytes=max(each.reserved_bytes or 0 for each in ranks) if has_peak else None,
        )


class SweepReport(NamedTuple):
    results: list[ConfigResult]
    fitting: list[Choice]
    close: list[Choice]  # the leaders that more iterations could tell apart
    verdict: str


def judge(results: list[ConfigResult], limit_bytes: int | None) -> SweepReport:
    ran = {each.layout: each.phase for each in results if each.phase is not None}
    held = {each.layout: each.reserved_bytes or math.inf for each in results}
    fitting = [layout for layout in ran if limit_bytes is None or held[layout] <= limit_bytes]
    within = "" if limit_bytes is None else f" within {size_text(limit_bytes)}"
    if not fitting:
        return SweepReport(results, [], [], f"No config ran{within}.")
    # Configs may have different batches, so what they trained decides if all have counted it.
    unit = next((name for name in ("tokens", "samples") if all(ran[layout].rates[name] for layout in fitting)), None)
    costs = {layout: (ran[layout].step_ns or 0) / (ran[layout].counts.get(unit or "") or 1) for layout in fitting}
    best, *others = sorted(fitting, key=costs.__getitem__)
    pace = f"{ran[best].rates[unit]:,.0f} {unit}/s" if unit else f"{time_text(costs[best])} per iteration"
    if unit is None and len({layout.ranks(("dp", "ep")) for layout in fitting}) > 1:
        why = "the configs have different numbers of replicas, and their tokens and samples are not known"
        shortest = f"{best.label} has the shortest iteration, at {time_text(costs[best])}"
        return SweepReport(
            results, fitting, [], f"No winner{within}: {why}. {shortest}; rankprof.count would settle it."
        )
    noise = {layout: _iteration_costs(ran[layout], costs[layout]) for layout in fitting}
    gaps = {each: change_of("", (costs[best], costs[each]), noise[best], noise[each]).worsening for each in others}
    tied = [layout for layout, (least, _, _) in gaps.items() if least <= _MARGIN]
    close = [layout for layout in tied if gaps[layout][2] > 2 * _MARGIN]
    verdict = f"Fastest{within}: {best.label}, at {pace}."
    if tied:
        verdict = (
            f"A tie{within}: {listed([each.label for each in (best, *tied)])} cannot be told apart, at about {pace}."
        )
    caveat = "" if unit else " Neither tokens nor samples were counted, so this assumes equal batches."
    if left_out := sum(each.status == NOT_RUN for each in results):
        caveat += f" The budget left out {left_out} of the {len(results)} configs, which were not measured."
    return SweepReport(results, fitting, [best, *close] if close else [], verdict + caveat)


def _iteration_costs(phase: Phase, cost: float) -> Array:
    assert phase.slowest is not None
    return np.asarray(np.array(phase.slowest.times_ns[:]) * (cost / phase.slowest.mean_ns))
