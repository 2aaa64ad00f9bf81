"""Reads many ranks' traces side by side, and keeps only their figures."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rankprof.analysis.kernel_report import Kernels, RankKernels, RankTables
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.traces.dataset_rows import tables_of
from rankprof.analysis.traces.differences import straggler_of
from rankprof.analysis.traces.model import TraceError
from rankprof.analysis.traces.sources import Source, read_trace
from rankprof.analysis.traces.summary import summarise
from rankprof.analysis.traces.work import Work
from rankprof.analysis.wording import counted, listed, ranks, time_text

_VENDOR_TOLERANCE = 0.01
MOST_RANKS = 1 << 20


class _Read(NamedTuple):
    rank: int | None
    world_size: int | None
    start_ns: int
    kernels: RankKernels
    tables: RankTables | None
    warnings: list[str]


class TraceSet(NamedTuple):
    kernels: Kernels
    tables: list[RankTables]
    world_size: int | None
    missing_ranks: list[int]
    notes: list[str]
    errors: list[str]  # one line for each source that gave nothing


def _read(source: Source, with_tables: bool) -> _Read | str:
    try:
        trace = read_trace(source)
    except TraceError as error:
        return str(error)
    work, notes = Work(trace), trace.notes
    kernels = summarise(work, str(source.path), source.on_cpu)
    ours_ns, theirs_ns = kernels.work_ns, notes.vendor_computing_ns
    if ours_ns and theirs_ns and abs(ours_ns - theirs_ns) > _VENDOR_TOLERANCE * theirs_ns:
        both = f"{time_text(ours_ns)} by its kernels, and {time_text(theirs_ns)} by its step_trace_time.csv"
        why = "some kernels are missing" if ours_ns < theirs_ns else "that file counts only what is inside steps"
        notes.warnings.append(f"{source.path} computes for {both}; {why}")
    start_ns = notes.base_ns + int((trace.ranges if work.on_host else trace.events).start_ns.min())
    tables = tables_of(work, source.on_cpu) if with_tables else None
    return _Read(notes.rank, notes.world_size, start_ns, kernels, tables, notes.warnings)


def read_ranks(sources: Sequence[Source], mapper: Mapper, with_tables: bool = False) -> TraceSet:
    read = functools.partial(_read, with_tables=with_tables)
    results = list(mapper("reading traces", read, sources, sum(each.size_bytes for each in sources)))
    traces = [each for each in results if isinstance(each, _Read)]
    sizes = sorted({each.world_size for each in traces if each.world_size})
    if len(sizes) > 1:
        raise TraceError(
            f"these traces are of different jobs, with {listed(list(map(str, sizes)))} ranks; give one job's"
        )
    chosen, notes = _by_rank(traces)
    notes = [*(warning for each in chosen.values() for warning in each.warnings), *notes]
    if len(chosen) > 1 and (cut := [rank for rank, each in chosen.items() if not each.kernels.is_whole]):
        notes.append(f"the trace of {ranks(cut)} is not whole, so it is not compared with any other")
    world_size = sizes[0] if sizes else None
    expected = range(world_size or 0) if world_size else range(min(chosen, default=0), max(chosen, default=0))
    missing = [rank for rank in expected[:MOST_RANKS] if rank not in chosen]
    kernels = [each.kernels._replace(rank=rank) for rank, each in chosen.items()]
    tables = [each.tables._replace(rank=rank) for rank, each in chosen.items() if each.tables is not None]
    errors = [each for each in results if isinstance(each, str)]
    return TraceSet(Kernels(kernels, straggler_of(kernels)), tables, world_size, missing, notes, errors)


def _by_rank(traces: list[_Read]) -> tuple[dict[int, _Read], list[str]]:
    """A profiler with a repeating schedule leaves several traces of each rank, of which the latest is kept."""
    named = {each.rank: each for each in sorted(traces, key=lambda each: each.start_ns) if each.rank is not None}
    unnamed, notes = [each for each in traces if each.rank is None], []
    if earlier := [each for each in traces if each.rank is not None and named[each.rank] is not each]:
        whose, paths = ranks(each.rank or 0 for each in earlier), listed([each.kernels.path for each in earlier])
        notes.append(f"only the latest trace of {whose} is read, and not {paths}")
    if named and unnamed:
        notes.append(f"left out, as they name no rank: {listed([each.kernels.path for each in unnamed])}")
    elif len(unnamed) > 1:
        notes.append(
            f"the {counted(len(unnamed), 'trace')} name no rank, so they are numbered in the order of their names"
        )
    elif unnamed:
        notes.append("the trace names no rank, so it is shown as rank 0")
    return dict(sorted(named.items())) or dict(enumerate(unnamed)), notes
