"""Puts together the report on traces and dumps that come with no run."""

from __future__ import annotations

from rankprof.analysis.kernel_report import Kernels
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.report import Diagnosis, Finding, TraceReport
from rankprof.analysis.traces.dumps import Dump, read_dump
from rankprof.analysis.traces.findings import finding_of
from rankprof.analysis.traces.hangs import Job, find_hang
from rankprof.analysis.traces.model import TraceError
from rankprof.analysis.traces.ranks import read_ranks
from rankprof.analysis.traces.sources import DUMP, Source, Sources
from rankprof.analysis.wording import counted, listed, ranks, time_text

_MOST_ERRORS = 3


def nothing_read(errors: list[str]) -> TraceError:
    rest = len(errors) - _MOST_ERRORS
    return TraceError("; ".join(errors[:_MOST_ERRORS]) + f"; and {rest} more of the like" * (rest > 0))


def report_of_traces(sources: Sources, mapper: Mapper) -> TraceReport:
    traces = read_ranks([each for each in sources.found if each.format != DUMP], mapper)
    dumped = [each for each in sources.found if each.format == DUMP]
    results = list(mapper("reading dumps", _dump, dumped))
    dumps = [each for each in results if isinstance(each, Dump)]
    errors = [*sources.problems, *traces.errors, *(each for each in results if isinstance(each, str))]
    kernels, notes, name = traces.kernels, [*errors, *traces.notes], sources.found[0].config if sources.found else ""
    if not dumps and not kernels.ranks:
        raise nothing_read(errors)
    if traces.missing_ranks:
        notes.append(f"there is no trace of {ranks(traces.missing_ranks)}, so the slowest rank may be missing")
    if not dumps:
        return TraceReport(name, traces.world_size, traces.missing_ranks, diagnose_kernels(kernels), kernels, notes)
    job = Job(dumps)
    if len(job.dumps) < len(dumps):
        folders = listed(sorted({str(each.path.parent) for each in dumped}))
        raise TraceError(f"there are several dumps of one rank in {folders}; give the dumps of one hang")
    if job.missing:
        notes.append(f"there is no dump of {ranks(job.missing)}, which may have stopped first too")
    findings = [*filter(None, [find_hang(job)]), *_slow_rank(kernels)]
    verdict = findings[0].message if findings else f"No operation is unfinished in the {counted(len(dumps), 'dump')}."
    return TraceReport(
        name, len(job.ranks), job.missing, Diagnosis(verdict, findings, False, None, None), kernels, notes
    )


def diagnose_kernels(kernels: Kernels) -> Diagnosis:
    findings = _slow_rank(kernels)
    return Diagnosis(findings[0].message if findings else _verdict(kernels), findings, False, None, None)


def _dump(source: Source) -> Dump | str:
    try:
        return read_dump(source.path)
    except TraceError as error:
        return str(error)


def _slow_rank(kernels: Kernels) -> list[Finding]:
    if (straggler := kernels.straggler) is None:
        return []
    (own,) = (each for each in kernels.ranks if each.rank == straggler.rank)
    idle_ns, computing_ns = straggler.idle_ns or 0, straggler.computing_ns
    if idle_ns > computing_ns:
        how = f"its device idles for {time_text(idle_ns)} longer"
        advice = "See below why its device idled, and check what else runs on its host."
    else:
        how = f"{'its device computes' if own.time else 'its operators run'} for {time_text(computing_ns)} longer"
        advice = "If the same kernels take longer there, check its device; if it runs others, balance the work."
    problem = f"Rank {own.rank} is the slowest of the {len(kernels.ranks)} traced ranks: {how} than on the others."
    cost = ""  # without collectives in the trace, nothing shows that the others wait for it
    if straggler.waiting_ns is not None:
        waited_ns = -straggler.waiting_ns
        share = "" if own.time is None else f", {waited_ns / own.time.span_ns:.1%} of the traced time"
        cost = f"The others wait {time_text(waited_ns)} longer in communication{share}."
    return [finding_of("slow_rank", [own.rank], problem, cost, advice, [])]


def _verdict(kernels: Kernels) -> str:
    times = [each.time for each in kernels.ranks if each.time is not None]
    whole = [each for each in kernels.ranks if each.is_whole]
    if not times and not whole:
        return "No kernel comes before the point at which the trace is cut short."
    if not times:
        subject = "The trace has" if len(kernels.ranks) == 1 else "The traces have"
        return f"{subject} no kernels: the job ran on the CPU, or the device's activity was not recorded."
    span_ns = sum(each.span_ns for each in times) or 1
    computing, exposed, idle = (
        sum(getattr(each, field) for each in times) / span_ns for field in ("computing_ns", "exposed_ns", "idle_ns")
    )
    shares = f"{computing:.0%} computing, {exposed:.0%} exposed communication and {idle:.0%} idle"
    were_compared = sum(each.time is not None for each in whole) > 1
    return f"{'No traced rank stands out. ' * were_compared}The device's time is {shares}."
