"""Makes a whole report: the figures, the findings and the verdict."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from rankprof.analysis.charts import charts_of
from rankprof.analysis.figures.engine import Totals, report_from, totals_of, with_details
from rankprof.analysis.figures.notes import HOW_TO_MARK
from rankprof.analysis.findings import (
    data_loading,
    exposed_communication,
    failure,
    memory_growth,
    memory_imbalance,
    ring_imbalance,
    slow_link,
    slow_rank,
    slow_stage,
    spike,
    uneven_work,
)
from rankprof.analysis.findings.candidate import Candidate, Doubt
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.resolver import resolve
from rankprof.analysis.mapping import Mapper, one_by_one
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import FEWEST_ITERATIONS, Diagnosis, Finding, Report
from rankprof.analysis.runs.run import Run
from rankprof.analysis.runs.series import Series
from rankprof.analysis.wording import counted, listed, ranks
from rankprof.schema import FINISHED, INCOMPLETE, STOPPED

# Each has `find(case)`, which yields candidates and doubts. Their order does not matter.
FINDERS = (
    slow_rank,
    slow_link,
    slow_stage,
    uneven_work,
    ring_imbalance,
    data_loading,
    exposed_communication,
    spike,
    memory_growth,
    memory_imbalance,
)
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
    totals, causes, doubts = totals_of(run), list[Candidate](), list[Doubt]()
    case = None if totals.main_phase is None else Case(Series(run, totals.main_phase), totals.own, mapper)
    if case is not None:
        found = [each for finder in FINDERS for each in finder.find(case)]
        causes, doubts = resolve(case, [each for each in found if isinstance(each, Candidate)])
        doubts += sorted((each for each in found if isinstance(each, Doubt)), key=lambda each: each.is_minor)
    failures = list(map(_finding, failure.find(run)))
    findings = [*failures, *map(_finding, causes)]
    blamed = [rank for each in findings for rank in each.ranks]
    totals = with_details(totals, affordable(run, blamed, with_charts), mapper, keeps_samples=with_charts)
    report = report_from(totals)
    diagnosis = Diagnosis(
        failures[0].message if failures else _lead(run) + _verdict(run, case, findings, doubts),
        findings,
        is_healthy=not (findings or doubts or case is None or case.work is None),
        slowdown=None if case is None else case.overall_slowdown(),
        replay=None if case is None else case.replay,
    )
    unsaid = [each.text for each in doubts if each.text not in diagnosis.verdict]
    notes = [*unsaid, *report.notes, *([] if case is None else _notes(case, totals))]
    charts = charts_of(report, case, totals.details, blamed) if with_charts and case is not None else None
    return report._replace(diagnosis=diagnosis, notes=notes, charts=charts)


def _finding(candidate: Candidate) -> Finding:
    said, slowdown = candidate.words(), candidate.slowdown
    cost = "" if slowdown is None else said.cost.format(slowdown)
    message = f"{said.problem[0].upper()}{said.problem[1:]}{cost}; try {said.advice}."
    return Finding(candidate.kind, candidate.ranks, slowdown, message, said.evidence, said.advice, candidate.details())


def _lead(run: Run) -> str:
    if run.status == INCOMPLETE:
        cut = ranks(each.rank for each in run.outcome.ranks if each.kind == INCOMPLETE)
        return f"The record of {cut} is cut short, so how the job ended is not known. "
    return "The job was stopped from outside. " if run.status == STOPPED else ""


def _verdict(run: Run, case: Case | None, findings: list[Finding], doubts: list[Doubt]) -> str:
    if findings:
        return findings[0].message
    if case is None:
        return (
            f"No iteration was recorded, so there is nothing to judge{f': {HOW_TO_MARK}' * (run.status == FINISHED)}."
        )
    if len(case.series) < FEWEST_ITERATIONS:
        return f"Too few iterations to tell: {len(case.series)} after warm-up, and it takes {FEWEST_ITERATIONS}."
    if doubts and not doubts[0].is_minor:
        return f"Cannot tell who is to blame: {doubts[0].text}."
    but = "".join(f", but {each.text}" for each in doubts[:1])
    if case.work is None:
        have = counted(len(case.sample), "iteration")
        return f"Too few iterations to tell: all ranks have detail for {have}, and it takes {FEWEST_ITERATIONS}{but}."
    calm = f"rank, stage or link stands out over {counted(len(case.series), 'iteration')}"
    return f"No {calm}{but}." if but else f"Nothing is to blame: no {calm}."


def _notes(case: Case, totals: Totals) -> Iterator[str]:
    series = case.everyone
    if not case.sample.has_all_ranks:
        yield f"the job is large, so the replay has only {len(case.series.ranks)} ranks: the busiest, and typical ones"
    read = {rank: own.phases[series.phase] for rank, own in totals.details.items() if series.phase in own.phases}
    stages = {rank: stage for rank, stage in zip(series.ranks, case.stages_of(series).tolist()) if rank in read}
    sizes, having, partial = collections.Counter(stages.values()), collections.defaultdict(list), dict[str, list[str]]()
    for rank in stages:
        for name in read[rank].spans:
            having[name].append(rank)
    for name, numbers in sorted(having.items()):
        if len(numbers) < sum(sizes[stage] for stage in {stages[rank] for rank in numbers}):
            partial.setdefault(ranks(numbers), []).append(name[:40])
    yield from (f"only on {who}: span {listed(names)}" for who, names in partial.items())
