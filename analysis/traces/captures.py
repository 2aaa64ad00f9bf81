"""A run's own captures, read like any other trace."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from pathlib import PurePosixPath

from rankprof.analysis.kernel_report import Kernels, KernelSlice
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Report
from rankprof.analysis.runs.run import Run
from rankprof.analysis.timeline import Placed
from rankprof.analysis.traces.model import TraceError
from rankprof.analysis.traces.ranks import TraceSet, read_ranks
from rankprof.analysis.traces.sources import DUMP, Source, read_trace, sources_in
from rankprof.analysis.traces.work import Work
from rankprof.schema import CAPTURE_FOLDER, Capture


def _sources(record: Record, capture: Capture, config: str, problems: list[str]) -> list[Source]:
    """A record cannot point outside its folder of captures."""
    path, known = record.path.parent / CAPTURE_FOLDER / PurePosixPath(capture.path or "").name, len(problems)
    found = [each for each in sources_in(path, problems) if each.format != DUMP] if path.name != ".." else []
    if not found and len(problems) == known:
        problems.append(f"rank {record.rank}'s capture, {path}, is missing or is not a trace")
    on_cpu = record.device == "cpu"
    return [each._replace(config=config, rank=record.rank, on_cpu=on_cpu) for each in found[-1:]]


def _written(record: Record) -> list[Capture]:
    return [each for each in record.captures if each.done and each.path]


def latest_sources(run: Run, problems: list[str], request: int | None = None) -> list[Source]:
    """Each rank's latest capture, or its answer to one request."""
    own = ((record, [each for each in _written(record) if request in (None, each.request)]) for record in run.records)
    return [source for record, done in own if done for source in _sources(record, done[-1], run.config, problems)]


def read_captures(run: Run, mapper: Mapper, with_tables: bool = False, request: int | None = None) -> TraceSet:
    problems: list[str] = []
    try:
        traces = read_ranks(latest_sources(run, problems, request), mapper, with_tables)
    except TraceError as error:
        return TraceSet(Kernels([], None), [], None, [], [], [str(error)])
    return traces._replace(errors=[*problems, *traces.errors])


def with_captures(report: Report, run: Run, mapper: Mapper) -> Report:
    traces = read_captures(run, mapper)
    notes = [*report.notes, *traces.errors, *traces.notes]
    return report._replace(kernels=traces.kernels if traces.kernels.ranks else None, notes=notes)


def _track_name(stream: Hashable) -> str:
    name = str(stream).removeprefix("stream ")  # as older traces call it
    return f"kernels, stream {name}" if name else "kernels"


def slices_of(record: Record, shown: Sequence[Placed], problems: list[str]) -> Iterator[KernelSlice]:
    """The captured kernels of the iterations that are shown, on the timeline's clock."""
    own = [each for each in shown if each.rank == record.rank]
    for capture in _written(record):
        starts_ns = {
            each.iteration.number: each.iteration.at_ns
            for each in own
            if each.iteration.phase == capture.phase and capture.first <= each.iteration.number <= capture.last
        }
        for source in _sources(record, capture, "", problems) if starts_ns else ():
            try:
                work = Work(read_trace(source))
            except TraceError as error:
                problems.append(str(error))
                continue
            marks_ns = {number: int(work.trace.ranges.start_ns[at]) for at, number in work.step_ranges().items()}
            if not (both := starts_ns.keys() & marks_ns.keys()):
                problems.append(f"{source.path} marks no iterations, so it cannot be placed on the timeline")
                continue
            # A detected iteration is marked a little after it begins, and a device starts one after its host does.
            near = (each for each in own if capture.first - 1 <= each.iteration.number <= capture.last + 1)
            shift_ns = max(starts_ns[number] - marks_ns[number] for number in both)
            shift_ns += min(each.start_ns - each.iteration.at_ns for each in near)
            tracks = list(map(_track_name, work.trace.streams))
            columns = work.events.start_ns, work.events.end_ns, work.events.stream, work.sort, work.step
            for start_ns, end_ns, stream, sort, step in zip(*(each.tolist() for each in columns)):
                if step in starts_ns:
                    track = f"operators, thread {stream}" if work.on_host else tracks[stream]
                    yield KernelSlice(record.rank, track, start_ns + shift_ns, end_ns + shift_ns, work.sorts[sort].name)
