"""Puts a report's figures together: from whole records, or from the running totals that a job keeps."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rankprof.analysis.figures.details import DetailTotals, detail_totals
from rankprof.analysis.figures.notes import notes_of
from rankprof.analysis.figures.phases import Measured, phase_of
from rankprof.analysis.figures.rings import extremes, profiles
from rankprof.analysis.figures.timings import Timings, timings_of
from rankprof.analysis.figures.totals import PhaseTotals
from rankprof.analysis.mapping import Mapper, one_by_one
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Finding, Rank, Report
from rankprof.analysis.runs.rank_status import ALIVE, RankStatus
from rankprof.analysis.runs.run import Run
from rankprof.analysis.runs.series import Series
from rankprof.analysis.wording import time_text
from rankprof.schema import FINISHED, OTHER, OTHER_PHASES, OUT_OF_MEMORY, TRAIN, UNFINISHED

# The optimizer makes its state in the first iteration, so the second is the first that can have the usual peak.
_ITERATIONS_TO_THE_PEAK = 2


class Totals(NamedTuple):
    """All that the figures are worked out from."""

    run: Run
    own: dict[int, dict[str, PhaseTotals]]  # by rank and phase, over the iterations that the rank timed
    phases: dict[str, Measured]
    details: dict[int, DetailTotals]  # by rank. A rank is absent if its detail was not read

    @property
    def main_phase(self) -> str | None:
        return max(self.phases, key=lambda name: (name == TRAIN, self.phases[name].timings.total_ns), default=None)


def totals_of(run: Run) -> Totals:
    """From whole records, as yet without their detail."""
    own = {each.rank: {name: PhaseTotals().add(table) for name, table in each.phases.items()} for each in run.records}
    phases = {}
    for name in run.phases:
        series = Series(run, name)
        shared = {
            rank: own[rank][name] if own[rank][name].count == len(series) else PhaseTotals().add(table.take(rows))
            for rank, table, rows in zip(series.ranks, series.tables, series.rows)
        }
        phases[name] = Measured(timings_of(series), shared)
    return Totals(run, own, phases, {})


def with_details(totals: Totals, records: list[Record], mapper: Mapper, keeps_samples: bool = False) -> Totals:
    def read(record: Record) -> tuple[DetailTotals, set[int]]:
        return detail_totals(record, keeps_samples), record.damaged_lines

    details, size_bytes = {}, sum(record.bytes_read for record in records)
    for record, (own, damaged_lines) in zip(records, mapper("reading detail", read, records, size_bytes)):
        details[record.rank], record.damaged_lines = own, damaged_lines
    return totals._replace(details=details)


def figures_of(run: Run, mapper: Mapper = one_by_one) -> Report:
    """A report with no diagnosis, which is all that the exports need."""
    return report_from(with_details(totals_of(run), run.records, mapper))


def report_from(totals: Totals, findings: Iterable[Finding] = ()) -> Report:
    run, phases = totals.run, {}
    for name, measured in totals.phases.items():
        details = {rank: each.phases[name] for rank, each in totals.details.items() if name in each.phases}
        phases[name] = phase_of(run, name, Measured(Timings([], []), {}) if name == OTHER_PHASES else measured, details)
    ran_out = any(each.kind == OUT_OF_MEMORY for each in run.outcome.ranks)
    ranks = {each.rank: _rank(each, totals.own[each.rank].values(), ran_out) for each in run.outcome.ranks}
    pp_size = run.meta.get("pp_size")
    report = Report(
        run.id,
        run.config,
        run.status,
        run.world_size,
        pp_size=pp_size if type(pp_size) is int and pp_size > 0 else run.label.layout.pp or 1,
        missing_ranks=run.missing_ranks,
        meta=run.given_meta or run.meta,
        meta_is_given=bool(run.given_meta),
        ranks=ranks,
        peak=extremes(list(ranks), np.array([each.peak_bytes for each in ranks.values()], float)),
        phases=list(phases.values()),
        main=None if totals.main_phase is None else phases[totals.main_phase],
        rings=profiles(
            [mean for each in totals.details.values() for mean in each.rings], len(totals.details) == len(ranks)
        ),
        notes=[],
    )
    return report._replace(notes=list(notes_of(run, report, totals.own, totals.details, findings)))


def _rank(status: RankStatus, totals: Iterable[PhaseTotals], ran_out: bool) -> Rank:
    """A job that ran out of memory, or was cut short at its start, never reached its peak on any rank."""
    record = status.record
    peak_bytes, at_peak = record.peak_bytes, record.snapshot("peak")
    done = (table.numbers[-1] + (not table.flags[-1] & UNFINISHED) for table in record.phases.values())
    has_settled = status.kind == FINISHED or max(done, default=0) >= _ITERATIONS_TO_THE_PEAK
    reserved = [(at_peak and at_peak.reserved_bytes) or 0, *(each.reserved_bytes for each in totals)]
    reserved_bytes = None if peak_bytes is None else max(peak_bytes, *reserved)
    has_reached = peak_bytes is not None and bool(has_settled) and not ran_out
    memory = peak_bytes, has_reached, reserved_bytes, at_peak, record.fact_as("peak_by_device", dict[str, int]) or {}
    return Rank(record.header.host, record.device, _state(status), *memory)


def _state(status: RankStatus) -> str:
    position, last = status.position, status.record.last
    if status.kind != ALIVE:
        return status.kind.replace("_", " ")
    if position is None:
        return "" if last is None else last.phase
    inside = " > ".join(each for each in (position.phase, position.part, *position.open[-2:]) if each and each != OTHER)
    return (
        f"still for {time_text(position.idle_ns)} in {inside or 'no iteration'}" if position.idle_ns > 2e9 else inside
    )
