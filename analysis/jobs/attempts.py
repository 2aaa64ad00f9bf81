"""One run that trains, on the wall clock, and the earlier runs that it carries on from."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Callable

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.findings import post_mortem
from rankprof.analysis.jobs.checkpoints import CLOCKS_DIFFER_NS, Checkpoints, Loads, loads_of
from rankprof.analysis.jobs.device_times import DeviceTimes
from rankprof.analysis.jobs.intervals import union_of, within_ns
from rankprof.analysis.jobs.listing import Listed, end_ns, role_of, start_ns
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import WALL_SHARES
from rankprof.analysis.runs.run import Run
from rankprof.schema import CHECKPOINT, EXCEPTION, FINISHED, RUNNING, STOPPED, TRAIN, UNFINISHED, Save

_MOST_RANKS = 8  # whose evaluation is looked at
_STALL_NS, _STALL_ITERATIONS = 20e9, 10  # for a job that goes on afterwards
_LAST_STALL_NS, _LAST_STALL_ITERATIONS = 2e9, 3


def _blocking(saves: list[Save]) -> Array:
    return union_of([np.array([(each.at_ns, each.at_ns + each.ns) for each in saves if each.blocks]).reshape(-1, 2)])


def blocking_ns(saves: list[Save]) -> float:
    return float(np.diff(_blocking(saves)).sum())


def trains(run: Run) -> bool:
    """A run that failed in its first iteration has only a position in training."""
    return TRAIN in run.phases or not (run.phases or run.status == FINISHED)


class RunTimes:
    """It holds no record. Its times count from the run's start."""

    def __init__(self, run: Run) -> None:
        self.run_id, self.status, self.start_ns = run.id, run.status, start_ns(run)
        self.kind = run.workload["script"], role_of(run), run.workload["model"]
        self.wall_ns = float(end_ns(run) - self.start_ns)
        self.damage, self._launch = run.damage, run.records[0].fact("launch", str)
        is_ended_by_ray = run.status == STOPPED and run.records[0].fact("ray_job", str) is not None
        self.has_failed = run.status not in (FINISHED, RUNNING) and not is_ended_by_ray
        self.loads = loads_of(run)
        counts = {each.fact("earlier_updates", int) for each in run.records} - {None}
        self._earlier_updates = counts.pop() if len(counts) == 1 else None
        first = next(iter(post_mortem.find(run)), None)
        self.ended_by = None if first is None else first.words().problem
        self.hosts = sorted({each.header.host for each in run.records if first and each.rank in first.ranks})
        has_hung = first is not None and first.kind == "hang"
        positions = [(each, each.heartbeat) for each in run.records if each.heartbeat is not None]
        self._was_saving = not has_hung and any(each.part == CHECKPOINT for _, each in positions)
        errors = ((record, each) for record in run.records for each in record.incidents if each.kind == EXCEPTION)
        self._error_ns = min((self._at_ns(record) + each.at_ns for record, each in errors), default=math.inf)
        saves = sorted(pair for each in run.records if each.saves for pair in self._saves_of(each))
        self.saved = Checkpoints([save for save, _ in saves], [row for _, row in saves], np.empty(0))
        self._saving = _blocking(self.saved.saves)
        self._rolled_back = union_of([])
        training = [each for each in run.records if TRAIN in each.phases]
        pausing = training or run.records  # ranks that only run a model do so beside the training
        spread = pausing[:: -(-len(pausing) // _MOST_RANKS)]
        self._paused = union_of([self._saving, *(DeviceTimes(each, self._at_ns(each)).others for each in spread)])
        self.iterations = 0
        moved_ns = max((self._at_ns(record) + each.at_ns - each.idle_ns for record, each in positions), default=0)
        self.first_ns = self.last_ns = min(moved_ns, self.wall_ns) if has_hung else self.wall_ns  # of training
        self._typical_ns, self._held = 0.0, self._paused
        if training:
            self._add_training(max(training, key=lambda each: np.sum(each.phases[TRAIN].flags & UNFINISHED == 0)))

    def _at_ns(self, record: Record) -> int:
        return record.header.wall_ns - self.start_ns

    def _saves_of(self, record: Record) -> Iterator[tuple[Save, int]]:
        """Each with the number of iterations that had begun. A save first waits for the work that is still queued."""
        times = DeviceTimes(record, self._at_ns(record))
        begun_ns = np.array([each.at_ns for each in record.saves]) + self._at_ns(record)
        rows = times.host_starts_ns.searchsorted(begun_ns).tolist()
        for each, at_ns, reached_ns, row in zip(record.saves, begun_ns.tolist(), times.reached_ns(begun_ns), rows):
            queued_ns = min(round(reached_ns - at_ns), each.ns)
            yield each._replace(at_ns=at_ns + queued_ns, ns=each.ns - queued_ns), row

    def _add_training(self, record: Record) -> None:
        times = DeviceTimes(record, self._at_ns(record))
        starts_ns, lengths_ns = times.training[:, 0], times.lengths_ns
        if not len(starts_ns):
            self.first_ns = self.last_ns = min(self.first_ns, self.wall_ns)
            return
        self._typical_ns = typical_ns = float(np.median(lengths_ns[-1000:]))
        self.iterations, self.last_ns = len(starts_ns), float(times.training[-1, 1])
        self.saved = self.saved._replace(starts_ns=starts_ns)
        restored = record.fact_as("rollbacks", list[tuple[int, int]]) or ()
        rollbacks = [
            (float(times.reached_ns(self._at_ns(record) + at)), float(ns - self.start_ns)) for at, ns in restored
        ]
        self._rolled_back = union_of(np.array([each]) for each in self.saved.with_optimizer().rolled_back_ns(rollbacks))
        # What the first iteration takes beyond the usual, as in compiling, is start-up.
        self.first_ns = float(starts_ns[0] + max(0, lengths_ns[0] - typical_ns) * (len(starts_ns) > 2))
        self.wall_ns = max(self.wall_ns, self.last_ns)
        stalls = np.column_stack([starts_ns + typical_ns, starts_ns + lengths_ns])[1:]
        self._held = union_of([self._paused, stalls[lengths_ns[1:] > max(_STALL_NS, _STALL_ITERATIONS * typical_ns)]])

    def source_by_count_ns(self, loads: Loads) -> float | None:
        """When it had the optimizer's state that a later run loaded, if it did."""
        if (
            loads.updates is None
            or self._earlier_updates is None
            or max(loads.files_ns, default=math.inf) < self.start_ns
        ):
            return None
        return self.saved.with_optimizer().after_updates_ns(loads.updates - self._earlier_updates, self._typical_ns)

    def source_by_file_ns(self, loads: Loads) -> float | None:
        """The same, from the newest loaded file that was written after it began to train, and before it ended."""
        return self._source_of_ns(loads.files_ns)

    def source_by_weights_ns(self, loads: Loads) -> float | None:
        """The same, for a run that restored no optimizer. One that did may have loaded its best model besides."""
        return None if loads.has_optimizer else self._source_of_ns(loads.weights_ns)

    def _source_of_ns(self, files_ns: list[int]) -> float | None:
        for file_ns in (ns - self.start_ns for ns in files_ns):
            if self.first_ns <= file_ns <= self.wall_ns + CLOCKS_DIFFER_NS:
                return self.saved.with_optimizer().begun_for_ns(file_ns) or file_ns
        return None

    def is_start_of(self, other: RunTimes) -> bool:
        """Whether this is a folder for ranks of the other's launch that had yet to train. Its name may be numbered."""
        return self.run_id.partition(".")[0] == other._launch

    def was_resumed_by(self, later: RunTimes) -> bool:
        return any(source_ns(self, later.loads) is not None for source_ns in WAYS_TO_A_SOURCE)

    @property
    def saves_its_optimizer(self) -> bool:
        """A save that ends a finished run does not count, since the earlier ones may all be of another kind."""
        return any(self.has_failed or row < self.iterations for row in self.saved.with_optimizer().rows)

    def _tail(self, has_lost_work: bool, wall_ns: float) -> tuple[str, float]:
        """What the time after the last iteration went into, and when that ended. The rest is shutting down."""
        if not self.has_failed and self.status != RUNNING:
            return "other", wall_ns
        error_ns = max(self.last_ns, min(self._error_ns, wall_ns))
        if self._was_saving:
            return "checkpointing", error_ns
        still_ns = wall_ns - self.last_ns - within_ns(self._paused, self.last_ns, wall_ns)
        if self.has_failed and still_ns > max(_LAST_STALL_NS, _LAST_STALL_ITERATIONS * self._typical_ns):
            return "hanging", wall_ns
        return "lost_work" if has_lost_work else "other", error_ns

    def divided(self, kept_until_ns: float = math.inf, wall_ns: float = math.inf) -> dict[str, float]:
        """By the names in `WALL_SHARES`. The run may be cut off at `wall_ns`, where the next attempt began."""
        wall_ns = min(wall_ns, self.wall_ns)
        tail, tail_end_ns = self._tail(kept_until_ns < self.last_ns, wall_ns)
        kept_until_ns = min(max(kept_until_ns, self.first_ns), self.last_ns)
        edges_ns = np.clip([0, self.first_ns, kept_until_ns, self.last_ns, tail_end_ns, wall_ns], 0, wall_ns).tolist()
        times_ns = collections.defaultdict(float, dict.fromkeys(WALL_SHARES, 0.0))
        for name, *ends_ns in zip(("startup", "training", "lost_work", tail, "other"), edges_ns, edges_ns[1:]):
            saving_ns, paused_ns, held_ns = (
                within_ns(each, *ends_ns) for each in (self._saving, self._paused, self._held)
            )
            times_ns["checkpointing"] += saving_ns
            times_ns["evaluation"] += paused_ns - saving_ns
            times_ns["hanging"] += held_ns - paused_ns
            times_ns[name] += ends_ns[1] - ends_ns[0] - held_ns
        for ends_ns in np.clip(self._rolled_back, *edges_ns[1:3]).tolist():
            undone_ns = ends_ns[1] - ends_ns[0] - within_ns(self._held, *ends_ns)
            times_ns["training"] -= undone_ns
            times_ns["lost_work"] += undone_ns
        return {name: max(0, ns) for name, ns in times_ns.items()}


# The surest comes first.
WAYS_TO_A_SOURCE = RunTimes.source_by_count_ns, RunTimes.source_by_file_ns, RunTimes.source_by_weights_ns


def _is_alike(first: tuple[object, ...], second: tuple[object, ...]) -> bool:
    return all(None in pair or pair[0] == pair[1] for pair in zip(first, second))


def attempts_up_to(last: RunTimes, candidates: list[Listed], read: Callable[[Listed], Run]) -> list[RunTimes]:
    """Oldest first. An earlier run of the same script and model is an attempt if it failed, or was resumed from."""
    attempts = [last]
    for listed in reversed(candidates):
        if listed.header.wall_ns >= attempts[0].start_ns or not _is_alike((listed.header.script,), last.kind):
            continue
        with contextlib.suppress(RecordError):
            run = read(listed)
            if not trains(run) or not _is_alike((each := RunTimes(run)).kind, last.kind):
                continue
            overlaps = each.start_ns + each.wall_ns > attempts[0].start_ns
            if overlaps and each.is_start_of(attempts[0]):
                continue  # these ranks had yet to train, and that attempt includes them
            if overlaps and attempts[0].is_start_of(each):
                attempts[0] = each
                continue
            if each.iterations and each.start_ns + each.last_ns > attempts[0].start_ns + attempts[0].first_ns:
                continue  # the two trained side by side
            if not each.has_failed and not any(map(each.was_resumed_by, attempts)):
                break
            attempts.insert(0, each)
    return attempts
