"""A run's checkpoints, and which of them it or a later run went on from. Times count from the run's start."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.runs.run import Run
from rankprof.schema import MAX_ROLLBACKS, Save

CLOCKS_DIFFER_NS = 2 * 10**9  # at most, between hosts and a file server
_UNWRITTEN_NS = 10**9  # a killed rank's record lacks its last iterations


class Loads(NamedTuple):
    """What a run loaded before it trained."""

    files_ns: list[int]  # when they were written, in Unix time, newest first
    weights_ns: list[int]  # the same, for files that can hold no optimizer's state
    is_whole: bool
    has_optimizer: bool
    updates: int | None  # that the optimizer had had, by its own count


def loads_of(run: Run) -> Loads:
    records = run.records
    counts = {each.fact("restored_updates", int) for each in records} - {None}
    files_ns, weights_ns = (
        sorted({ns for each in records for ns in each.fact_as(name, list[int]) or ()}, reverse=True)
        for name in ("loaded_files_ns", "mapped_files_ns")
    )
    return Loads(
        files_ns,
        weights_ns,
        not run.missing_ranks and all(each.fact("saw_all_loads", bool) for each in records),
        any(each.fact("restored_optimizer", bool) for each in records),
        counts.pop() if len(counts) == 1 else None,
    )


class Checkpoints(NamedTuple):
    """The saves between two iterations are one checkpoint, since that may be several files."""

    saves: list[Save]  # in order
    save_rows: list[int]  # how many iterations had begun by each of those
    starts_ns: Array  # of the run's iterations

    @property
    def rows(self) -> list[int]:
        return sorted(set(self.save_rows))

    @property
    def last_ns(self) -> float:
        return self.saves[-1].at_ns if self.saves else -math.inf

    def with_optimizer(self) -> Checkpoints:
        rows = {row for each, row in zip(self.saves, self.save_rows) if each.has_optimizer}
        kept = [at for at, row in enumerate(self.save_rows) if row in rows]
        return self._replace(saves=[self.saves[at] for at in kept], save_rows=[self.save_rows[at] for at in kept])

    def begun_for_ns(self, file_ns: float) -> float | None:
        """When the one began that wrote a file of this time. The writing may have gone on in the background."""
        _, firsts = np.unique(self.save_rows, return_index=True)
        begun_ns = np.sort([self.saves[at].at_ns for at in firsts])
        slack_ns = min([CLOCKS_DIFFER_NS, *np.diff(begun_ns) / 8])
        return next(map(float, begun_ns[begun_ns <= file_ns + slack_ns][-1:]), None)

    def after_updates_ns(self, count: int, typical_ns: float) -> float | None:
        """When the run had made so many updates, if it did."""
        if not typical_ns or not 0 < count <= len(self.starts_ns) + 1 + _UNWRITTEN_NS / typical_ns:
            return None
        saves = [each for each, row in zip(self.saves, self.save_rows) if row in (count, count + 1)]
        if saves:
            return saves[-1].at_ns
        return float(self.starts_ns[count]) if count < len(self.starts_ns) else math.inf

    def rolled_back_ns(self, rollbacks: list[tuple[float, float]]) -> Iterator[tuple[float, float]]:
        """Given when the run restored its optimizer and from a file of what time, gives the stretches that it undid.

        A job that loads about as often as it saves keeps several states on disk, as federated learning does.
        """
        if len(rollbacks) < MAX_ROLLBACKS and 2 * len(rollbacks) <= len(self.rows):
            for at_ns, file_ns in rollbacks:
                if (begun_ns := self.begun_for_ns(file_ns)) is not None and begun_ns < at_ns:
                    yield begun_ns, at_ns
