"""Everything that a report says about one run."""

from __future__ import annotations

from typing import NamedTuple

from rankprof.analysis.findings import (
    data_loading,
    exposed_communication,
    failure,
    memory,
    ring_imbalance,
    slow_link,
    slow_rank,
    slow_stage,
    spike,
    uneven_work,
)
from rankprof.analysis.findings.case import MOST_REPLAY_ERROR, Case, Finding
from rankprof.analysis.folders import Progress
from rankprof.analysis.overview import Overview, overview_of
from rankprof.analysis.replay.sample import Sample, candidates
from rankprof.analysis.run import Run
from rankprof.analysis.series import Series, main_series

# Those that name a rank or a link come first, so that the rest can leave it out.
FINDERS = (
    slow_rank,
    slow_link,
    slow_stage,
    uneven_work,
    ring_imbalance,
    data_loading,
    exposed_communication,
    spike,
    memory,
)
_WINDOW_NS, _WINDOW_DETAILS = 30e9, 8
# A leak ends a job, so it ranks with a cause that slows one by this much.
_WEIGHTS = {"memory_growth": 1.1, "memory_imbalance": 1.0}


class Replay(NamedTuple):
    iterations: int
    measured_ns: float
    replayed_ns: float


class Diagnosis(NamedTuple):
    run: Run
    phases: list[Series]
    case: Case | None  # of the main phase
    findings: list[Finding]
    slowdown: float | None
    replay: Replay | None
    overview: Overview


def _window(series: Series) -> int:
    """Half a minute's iterations, and more if that is too few to tell."""
    by_time = int((series.slowest_ns[::-1].cumsum() < _WINDOW_NS).sum())
    detailed = candidates(series)[-_WINDOW_DETAILS:]
    return max(by_time, 2 * _WINDOW_DETAILS, int((series.numbers >= detailed[0]).sum()) if detailed else 0)


def _worst_first(findings: list[Finding]) -> list[Finding]:
    """A leak goes before the slowness of the very same ranks, since taking new memory takes their hosts time."""
    slow = next((finding for finding in findings if finding.kind == "slow_rank"), None)
    slow = None if slow is None or slow.evidence.held_up_by == "device" else slow

    def place(finding: Finding) -> tuple[float, bool]:
        weight = finding.slowdown or _WEIGHTS.get(finding.kind, 1.1)
        if finding.kind == "memory_growth" and slow is not None and slow.ranks == finding.ranks:
            return -max(weight, slow.slowdown or 0), False
        return -weight, True

    return sorted(findings, key=place)


def diagnose(run: Run, progress: Progress = lambda *_: None, recent: bool = False) -> Diagnosis:
    """With `recent`, only each phase's latest iterations are looked at."""
    phases = [Series(run, phase) for phase in run.phases]
    if recent:
        phases = [Series(run, series.phase, _window(series)) for series in phases]
    main = main_series(phases)
    case = None if main is None else Case(main, Sample(main, progress))
    findings: list[Finding] = []
    slowdown = replay = None
    if case is not None:
        for done, finder in enumerate(FINDERS):
            progress("looking for causes", done, len(FINDERS))
            findings += finder.find(case)
        findings = _worst_first(findings)
        if case.work is not None:
            slowdown, replay = case.overall_slowdown(), Replay(len(case.sample), case.measured_ns, case.replayed_ns)
            if abs(case.replay_error) > MOST_REPLAY_ERROR:
                slowdown, findings = None, [finding._replace(slowdown=None) for finding in findings]
    return Diagnosis(run, phases, case, [*failure.find(run), *findings], slowdown, replay, overview_of(run, case))
