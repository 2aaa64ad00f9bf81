"""Merges the ranks' files of times inside a job. It goes on from the last merge that was kept, so neither its work nor
its memory grows with the run.
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable

import msgspec
import numpy as np

from rankprof.analysis.figures.timings import Timings
from rankprof.analysis.runs.run import Run
from rankprof.files import replace
from rankprof.int_file import ITEM_BYTES, IntFile
from rankprof.job.digests import FLAG_BITS, times_path
from rankprof.schema import CAPTURED, GATED, UNTIMED, WARMUP

_VALUES_AT_ONCE = 1 << 20  # over all ranks
_ITERATIONS_AT_ONCE = 4096


class _Progress(msgspec.Struct):
    conditions: list[Any]  # the phase's ranks and captures. If they change, the merge starts again
    sums: dict[str, Any]  # the fields of `Timings`
    merged: int = 0  # iterations
    warmups: int = 0
    timed: int = 0


def merged_timings(run: Run, phase: str, pause: Callable[[], None], keep_progress: bool) -> Timings:
    """The run is made of digests. `pause` is called between short spells of work."""
    records = [record for record in run.records if phase in record.phases]
    paths = [times_path(each.path.parent, each.rank, each.texts("timed_phases").index(phase)) for each in records]
    count = min(path.stat().st_size for path in paths) // ITEM_BYTES
    ranks, kept = [record.rank for record in records], paths[0].with_suffix(".merged")
    captured = [[first - 1, last + 1] for name, first, last in run.captured if name == phase]
    progress = _kept(kept, [ranks, captured]) or _Progress([ranks, captured], {"by_rank_ns": [0] * len(ranks)})
    places, slowest_ns = (IntFile(kept.with_suffix(suffix), progress.timed) for suffix in (".places", ".slowest"))
    timings = Timings(ranks, places=places, slowest_ns=slowest_ns, **progress.sums)
    at_once = max(1, min(_ITERATIONS_AT_ONCE, _VALUES_AT_ONCE // len(ranks)))
    while progress.merged < count:
        start, progress.merged = progress.merged, min(progress.merged + at_once, count)
        numbers, packed = np.arange(start, progress.merged), np.empty((len(paths), progress.merged - start), np.int64)
        for own, path in zip(packed, paths):
            own[:] = IntFile(path, count)[start : progress.merged]
            pause()
        flags = np.bitwise_or.reduce(packed)
        for first, last in captured:
            flags[(first <= numbers) & (numbers <= last)] |= CAPTURED
        timed, warmups = flags & UNTIMED == 0, progress.warmups + np.cumsum(flags & WARMUP > 0)
        timings.add((numbers - warmups)[timed], flags[timed] & GATED == 0, packed.T[timed] >> FLAG_BITS)
        progress.warmups, progress.timed = int(warmups[-1]), len(places)
        for column in (places, slowest_ns) if keep_progress else ():
            column.flush()
    if keep_progress:
        progress.sums = {
            name: getattr(timings, name) for name in ("by_rank_ns", "total_ns", "min_ns", "max_ns", "gated")
        }
        replace(kept, [msgspec.json.encode(progress)])
    return timings


def _kept(path: Path, conditions: list[Any]) -> _Progress | None:
    with contextlib.suppress(FileNotFoundError):
        progress = msgspec.json.decode(path.read_bytes(), type=_Progress)
        if progress.conditions == conditions:
            return progress
    return None
