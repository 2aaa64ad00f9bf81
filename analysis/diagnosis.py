"""Makes a whole report: the figures, the findings and the verdict."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.charts import charts_of
from rankprof.analysis.figures.breakdown import breakdown_of
from rankprof.analysis.figures.engine import Totals, report_from, totals_of, with_details
from rankprof.analysis.figures.experts import layers_of
from rankprof.analysis.figures.host_time import Hosts
from rankprof.analysis.figures.notes import HOW_TO_MARK, NEVER_UPDATED
from rankprof.analysis.findings import (
    allocator_retries,
    data_loading,
    debug_mode,
    device_sync,
    drift,
    expert_imbalance,
    exposed_communication,
    extra_communication,
    host_bound,
    memory_growth,
    memory_imbalance,
    onset,
    pipeline_bubble,
    post_mortem,
    recompilation,
    ring_imbalance,
    slow_link,
    slow_periods,
    slow_stage,
    spike,
    stray_memory,
    uneven_generation,
    uneven_work,
)
from rankprof.analysis.findings.candidate import STEADY_COST, Candidate, Doubt
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.left_behind import late_for_the_start
from rankprof.analysis.findings.pauses import without_marked_pauses_ns
from rankprof.analysis.findings.resolver import Cause, resolve
from rankprof.analysis.findings.rise import rise_between
from rankprof.analysis.findings.stretches import plainly_slower
from rankprof.analysis.mapping import Mapper, one_by_one
from rankprof.analysis.readers.record import Record
from rankprof.analysis.replay.work import GENERATING, MODEL
from rankprof.analysis.report import FEWEST_ITERATIONS, GAP_TO_SLOWEST, Diagnosis, Finding, Report, StackProfile
from rankprof.analysis.runs.run import Run
from rankprof.analysis.runs.series import Series
from rankprof.analysis.tables.frames import location_in
from rankprof.analysis.wording import (
    counted,
    joined,
    line_text,
    listed,
    part_name,
    percent_text,
    ranks,
    site_text,
    time_text,
    up_to,
)
from rankprof.schema import FINISHED, FORWARD, INCOMPLETE, INFERENCE, RUNNING, STOPPED, TRAIN

# Each has `find(case)`, which yields candidates and doubts. Their order does not matter.
FINDERS = (
    slow_periods,
    slow_link,
    slow_stage,
    uneven_work,
    uneven_generation,
    ring_imbalance,
    data_loading,
    exposed_communication,
    spike,
    memory_growth,
    memory_imbalance,
    host_bound,
    device_sync,
    recompilation,
    extra_communication,
    drift,
    pipeline_bubble,
    expert_imbalance,
    allocator_retries,
    debug_mode,
    stray_memory,
    onset,
)
_MODEL = (*MODEL, *GENERATING)
_LARGE_PHASE_SHARE = 0.25
_FEWEST_LATEST, _PLAIN_SLOWDOWN = 20, 1.15
_NOTABLE_DELAY = 0.02  # of the time
_WINDOW_NS, _WINDOW_DETAILS = 30e9, 8
# Detail takes long to read. Of a run that has more than a limit, a report reads only some ranks', of the last size.
_MOST_BYTES, _MOST_FOR_CHARTS, _SOME_BYTES = 150e6, 400e6, 6e6
_LINE_BYTES = 1200  # what a line costs besides its length
_MOST_LINES = 20_000  # without charts


def recent(run: Run) -> Run:
    """Each phase's last half minute, and more if that is too few iterations to tell."""
    firsts = dict.fromkeys(run.phases, 0)
    for series in (Series(run, phase) for phase in run.phases):
        count = max(int((series.slowest_ns[::-1].cumsum() < _WINDOW_NS).sum()), 2 * _WINDOW_DETAILS)
        firsts[series.phase] = min([*series.numbers[-count:][:1], *series.detailed[-_WINDOW_DETAILS:]], default=0)
    return run.since(firsts)


def affordable(run: Run, wanted: list[int], for_charts: bool) -> list[Record]:
    """The records whose detail a report reads: all, or some of the wanted and an even spread of the rest."""
    sizes = [
        size + _LINE_BYTES
        for each in run.records
        for places in each.detailed.values()
        for _, size, _ in places.values()
    ]
    fits = sum(sizes) <= _MOST_FOR_CHARTS if for_charts else sum(sizes) <= _MOST_BYTES and len(sizes) <= _MOST_LINES
    if fits or len(run.records) <= 16:
        return run.records
    spread = run.records[:: min(int(sum(sizes) // _SOME_BYTES) + 1, len(run.records) // 8)]
    chosen = {*wanted[: len(spread)], *(each.rank for each in spread)}
    return [record for record in run.records if record.rank in chosen]


def report_of(run: Run, mapper: Mapper = one_by_one, with_charts: bool = False) -> Report:
    totals, causes, doubts = totals_of(run), list[Cause](), list[Doubt]()
    case = None if totals.main_phase is None else Case(Series(run, totals.main_phase), totals.own, mapper)
    if case is not None:
        found = [] if run.never_updated else [each for finder in FINDERS for each in finder.find(case)]
        causes, doubts = resolve(case, [each for each in found if isinstance(each, Candidate)])
        if run.never_updated:
            doubts.insert(0, Doubt(NEVER_UPDATED))
        doubts += sorted((each for each in found if isinstance(each, Doubt)), key=lambda each: each.is_minor)
    failures = [_finding(Cause(each), case) for each in post_mortem.find(run)]
    findings = [*failures, *(_finding(each, case) for each in causes)]
    blamed = [rank for each in findings for rank in each.ranks]
    totals = with_details(totals, affordable(run, blamed, with_charts), mapper, keeps_samples=with_charts)
    if with_charts and len(totals.details) < len(run.records) and any(own.rings for own in totals.details.values()):
        totals = with_details(totals, run.records, mapper, keeps_samples=True)  # a page has every rank's ring steps
    report = _with_breakdowns(report_from(totals, findings), run, case)
    diagnosis = Diagnosis(
        failures[0].message
        if failures
        else _lead(run)
        + _verdict(run, case, findings, doubts)
        + _bound(report, findings) * all(each.is_minor for each in doubts)
        + _slower_for_a_while(case, findings)
        + _other_phases(report, findings)
        + _between_calls(case, findings),
        findings,
        is_healthy=not (findings or doubts or case is None or case.work is None),
        slowdown=None if case is None else case.overall_slowdown(),
        replay=None if case is None else case.replay,
    )
    notes = [*(each.text for each in doubts), *report.notes, *([] if case is None else _notes(case, totals))]
    notes = [each for each in dict.fromkeys(notes) if each not in diagnosis.verdict]
    charts = charts_of(report, case, totals.details, blamed) if with_charts and case is not None else None
    return report._replace(diagnosis=diagnosis, notes=notes, charts=charts)


def _with_breakdowns(report: Report, run: Run, case: Case | None) -> Report:
    phases, on_cpu = [], all(record.device == "cpu" for record in run.records)
    for phase in report.phases:
        if phase.parts:
            # Of a large job, the case also reads the last hosts, which would bias these means.
            if case is not None and phase is report.main and case.hosts.has_all_ranks:
                hosts = case.hosts
            else:
                hosts = Hosts(Series(run, phase.name))
            phase = phase._replace(breakdown=breakdown_of(phase, hosts, on_cpu, run))
        phases.append(phase)
    main = next((phase for phase in phases if report.main is not None and phase.name == report.main.name), None)
    return report._replace(phases=phases, main=main, experts=[] if case is None else layers_of(case.expert_trips))


def stack_profiles(run: Run) -> list[StackProfile]:
    """Of the main phase, for a flame graph."""
    phase = totals_of(run).main_phase
    return [] if phase is None else [host.profile(rank) for rank, host in Hosts(Series(run, phase)).by_rank.items()]


def _bound(report: Report, findings: list[Finding]) -> str:
    """Where nothing is to blame, what bounds the job."""
    main = report.main
    if findings or main is None or main.breakdown is None or main.iterations < FEWEST_ITERATIONS:
        return ""
    time_ns = max(1, sum(part.ns for name, part in main.parts.items() if name != GAP_TO_SLOWEST))
    (computing_ns, waiting_ns, idle_ns), is_bound = main.breakdown.whole, main.breakdown.idle_is_upper_bound
    computes, is_idle = f"The device computes{' at least' * is_bound}", f"is idle{' up to' * is_bound}"
    if all(each.device == "cpu" for each in report.ranks.values()):
        model_ns = sum(each.computing_ns or 0 for name, each in main.breakdown.parts.items() if name in _MODEL)
        shares = [("The model computes", model_ns), ("waits for transfers", waiting_ns)] if computing_ns else []
    elif computing_ns is None:
        shares = [(f"The device {is_idle}", idle_ns)]
    else:
        shares = [(computes, computing_ns), ("waits for transfers", waiting_ns), (is_idle, idle_ns)]
    texts = [
        f"{text} {(ns or 0) / time_ns:.0%}"
        for at, (text, ns) in enumerate(shares)
        if not at or (ns or 0) >= time_ns / 200
    ]
    if not texts or not shares[0][1]:
        return ""
    texts[0] += " of the time"
    return f" {joined(texts)}."


def _slower_for_a_while(case: Case | None, findings: list[Finding]) -> str:
    """A slowdown that all ranks shared and that has passed leaves nothing to fix, but it is no even pace either."""
    if findings or case is None or not len(series := case.everyone):
        return ""
    is_slower = plainly_slower(without_marked_pauses_ns(series))
    if not is_slower.any() or series.is_another_call.any() or series.inputs_explain(~is_slower, is_slower):
        return ""
    numbers = series.numbers[is_slower]
    slow_ns, usual_ns = (float(series.slowest_ns[each].mean()) for each in (is_slower, ~is_slower))
    which = f"iterations {numbers[0]} to {numbers[-1]}"
    if np.ptp(np.flatnonzero(is_slower)) >= len(numbers):
        which = f"{len(numbers)} of {which}"
    rise = rise_between(case, ~is_slower, is_slower, slow_ns / usual_ns)
    places = [] if rise.part is None else [f"in {part_name(rise.part)}"]
    places += [] if rise.line is None else [f"at {site_text(*rise.line.site)}"]
    places += ["where all ranks waited for communication"] * (rise.is_in_transfers and rise.part is not None)
    where = f" Most of the added time was {', '.join(places)}." * bool(places)
    return f" But {which} took {time_text(slow_ns)}, against {time_text(usual_ns)} for the rest.{where}"


def _other_phases(report: Report, findings: list[Finding]) -> str:
    """Training may be healthy, and yet get little of the time. A phase on another thread has no parts."""
    times_ns = {each.name: each.iterations * (each.step_ns or 0) for each in report.phases if FORWARD in each.parts}
    others = [name for name in times_ns if name != TRAIN]
    if findings or not others or TRAIN not in times_ns:
        return ""
    name = max(others, key=times_ns.__getitem__)
    share = times_ns[name] / max(sum(times_ns.values()), 1)
    return f" But the phase {name} takes {share:.0%} of all iterations' time." * (share >= _LARGE_PHASE_SHARE)


def _between_calls(case: Case | None, findings: list[Finding]) -> str:
    """An inference job's calls may be healthy, and yet wait long for their inputs. This is of the busiest rank."""
    if findings or case is None or case.everyone.phase != INFERENCE or len(series := case.everyone) < FEWEST_ITERATIONS:
        return ""
    if series.calls_overlap:
        return ""
    share = float((series.between_ns() / np.maximum(series.cycle_ns(), 1)).min())
    # Only the host's clock runs between calls, and a host that never waits for its device may be ever further ahead.
    amount = "at least " * bool(series.column("host_ns").sum() < series.time_ns.sum() / 2) + f"{share:.0%}"
    between = f" But the job spends {amount} of its time between calls, on loading data, waiting or other code."
    return between * (share >= _LARGE_PHASE_SHARE)


def _finding(cause: Cause, case: Case | None) -> Finding:
    candidate, is_a_rest, with_more_workers = cause
    said, slowdown = candidate.words(), candidate.slowdown
    cost, why_a_bound, lately, limit = said.other_cost, None, None, None
    if slowdown is not None and case is not None:
        whole_ns = candidate.whole_ns(case)
        if with_more_workers is not None:
            unlimited = percent_text(1 - 1 / with_more_workers)
            limit = f"After a fix, the DataLoader's workers set the pace. With more of them, it saves {unlimited}."
        share = 1 - 1 / slowdown
        why_a_bound = candidate.why_an_upper_bound(case, whole_ns / slowdown)
        lately = _if_it_has_ended(case, slowdown) if said.cost == STEADY_COST else None
        share_text = up_to(why_a_bound is not None) + percent_text(share)
        cost = said.cost.format(share=share_text, lost=time_text(share * whole_ns), whole=time_text(whole_ns))
        cost += " That leaves out what other findings explain." * is_a_rest
    return Finding(
        candidate.kind,
        candidate.ranks,
        None if candidate.is_a_lower_bound else slowdown,
        message=" ".join(filter(None, [said.problem, cost, said.advice])),
        evidence=[*said.evidence, *filter(None, [limit, why_a_bound, lately])],
        advice=said.advice,
        details=candidate.details() | ({"is_upper_bound": True} if why_a_bound else {}),
        location=said.location,
        problem=said.problem,
        cost=cost,
    )


def _if_it_has_ended(case: Case, slowdown: float) -> str | None:
    """A cause may have passed, as a cold cache does. The end of the run then has the pace that its fix would give."""
    times_ns = case.everyone.time_ns[len(case.everyone) * 3 // 4 :]
    latest_ns = float(times_ns.mean(axis=0).max())
    is_as_if_fixed = case.mean_ns - latest_ns > 0.75 * case.mean_ns * (1 - 1 / slowdown)
    if len(times_ns) < _FEWEST_LATEST or slowdown < _PLAIN_SLOWDOWN or not is_as_if_fixed:
        return None
    return f"It may have ended, since the last {len(times_ns)} iterations took only {time_text(latest_ns)} each."


def _lead(run: Run) -> str:
    if run.status == INCOMPLETE:
        cut = ranks(each.rank for each in run.outcome.ranks if each.kind == INCOMPLETE)
        return f"The record of {cut} is cut short, so how the job ended is not known. "
    return "The job was stopped from outside. " if run.status == STOPPED else ""


def _verdict(run: Run, case: Case | None, findings: list[Finding], doubts: list[Doubt]) -> str:
    if findings:
        return findings[0].message
    if run.status == RUNNING and (late := late_for_the_start(run.outcome.ranks)):
        line = location_in(late[0].stack)
        at = "" if line is None else f", which is at {line_text(line)}"
        return f"The job has yet to train: other ranks are waiting for {ranks(one.rank for one in late)}{at}."
    if case is None:
        return f"No iteration was recorded, so there is nothing to judge.{f' {HOW_TO_MARK}' * (run.status == FINISHED)}"
    needed = f"and at least {FEWEST_ITERATIONS} are needed."
    if len(case.series) < FEWEST_ITERATIONS:
        return f"Too few iterations to tell: {len(case.series)} ran after warm-up, {needed}"
    if doubts and not doubts[0].is_minor:
        return f"Cannot tell who is to blame. {doubts[0].text}"
    doubt = "".join(f" {each.text}" for each in doubts[:1])
    if case.work is None and np.isnan(case.everyone.part_ns(FORWARD)).all():
        return (
            f"No {'repeated ' * bool(doubt)}pause, gradual slowdown or memory leak was found.{doubt} "
            "Only whole iterations were timed, so nothing more can be told."
        )
    if case.work is None:
        detailed = f"all ranks were timed in detail in {len(case.sample)}, {needed}"
        return f"Too few iterations to tell: {detailed} Run the job for longer.{doubt}"
    over = counted(len(case.series), "iteration")
    if doubt:
        return f"No rank, stage or link stands out over {over}.{doubt}"
    return f"Nothing is to blame: no problem was found in {over}."


def _notes(case: Case, totals: Totals) -> Iterator[str]:
    series = case.everyone
    if not case.sample.has_all_ranks:
        yield f"The job is large, so only {len(case.series.ranks)} ranks were replayed: the busiest, and typical ones."
    if (share := series.detail_delay_ns.sum() / max(series.slowest_ns.sum(), 1)) >= _NOTABLE_DELAY:
        delays_ns = series.detail_delay_ns[series.detail_delay_ns > 0]
        yield (
            f"Measuring in detail slowed {counted(len(delays_ns), 'iteration')} by about "
            f"{time_text(float(np.median(delays_ns)))}, which is {percent_text(share)} of the reported time. "
            "That is rankprof's own cost, and its share falls as a run goes on."
        )
    if series.is_another_call.any():
        yield (
            "The job calls several models or methods, and its times are over all those calls. "
            "Only the one that takes most time was searched for pauses and drift."
        )
    if case.hosts.by_rank and case.hosts.is_complete and not case.hosts.has_all_ranks:
        yield f"The job is large, so idle time and source lines come from a sample of {len(case.hosts.by_rank)} ranks."
    read = {rank: own.phases[series.phase] for rank, own in totals.details.items() if series.phase in own.phases}
    stages = {rank: stage for rank, stage in case.stage_by_rank.items() if rank in read}
    sizes, having, partial = collections.Counter(stages.values()), collections.defaultdict(list), dict[str, list[str]]()
    for rank in stages:
        for name in read[rank].spans:
            having[name].append(rank)
    for name, numbers in sorted(having.items()):
        if len(numbers) < sum(sizes[stage] for stage in {stages[rank] for rank in numbers}):
            partial.setdefault(ranks(numbers), []).append(name[:40])
    yield from (f"Only {who} ran the span{'s' * (len(names) > 1)} {listed(names)}." for who, names in partial.items())
