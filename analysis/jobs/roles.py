"""A job whose processes have roles, such as trainers and rollout workers. Its runs overlap in time."""

from __future__ import annotations

import collections
import contextlib
import heapq
import statistics
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import Hosts, calls_another_process
from rankprof.analysis.jobs.device_times import in_turn, times_of
from rankprof.analysis.jobs.intervals import union_of, within_ns
from rankprof.analysis.jobs.listing import beside, end_ns, role_of, start_ns
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Role
from rankprof.analysis.runs.rank_status import last_line_ns
from rankprof.analysis.runs.run import Run
from rankprof.analysis.runs.series import Series
from rankprof.schema import (
    CRASHED,
    DATA,
    FINISHED,
    HUNG,
    INFERENCE,
    IO,
    LOCK,
    OTHER,
    OUT_OF_MEMORY,
    RUNNING,
    STOPPED,
    TRAIN,
)

_NO_ROLE = "no role"
_WORST_FIRST = OUT_OF_MEMORY, CRASHED, HUNG, RUNNING, STOPPED, FINISHED


def runs_of_job(run: Run, mapper: Mapper) -> list[Run]:
    """The run, and the others in its folder that have a role and are of the same job."""
    if role_of(run) is None:
        return [run]
    runs, ray_job = [run], run.records[0].fact("ray_job", str)
    for listed in beside(run):
        if listed.header.wall_ns <= end_ns(run) and listed.files[0].stat().st_mtime_ns >= start_ns(run):
            with contextlib.suppress(RecordError):
                other = listed.open(mapper)
                theirs = other.records[0].fact("ray_job", str)
                if (
                    role_of(other)
                    and end_ns(other) > start_ns(run)
                    and (theirs == ray_job or None in (theirs, ray_job))
                ):
                    runs.append(other)
    return runs


def _intervals(record: Record, phase: str) -> Array:
    """By iteration, in Unix time."""
    starts_ns, _, lengths_ns = times_of(record.phases[phase]).T
    return in_turn(starts_ns, lengths_ns) + record.header.wall_ns


def _busy(record: Record) -> Array:
    """By iteration: its start and end in Unix time, and the share of it that was work.

    A trainer waits for other roles between its parts, or in its loader.
    """
    rows = [np.empty((0, 3))]
    for phase, table in record.phases.items():
        idle_ns = table.part_ns(OTHER) + table.part_ns(DATA)
        shares = np.ones(len(table)) if phase == INFERENCE else 1 - idle_ns / np.maximum(table["device_ns"], 1)
        rows.append(np.column_stack([_intervals(record, phase), shares]))
    return np.concatenate(rows)


def _steady_ns(records: list[Record]) -> tuple[float, float] | None:
    """The trainers' iterations after warm-up, which are whole rounds of the job. Without any, all roles' are used."""
    for phases in ([TRAIN], [phase for record in records for phase in record.phases]):
        timed = (
            _intervals(each, name)[table.timed]
            for each in records
            for name, table in each.phases.items()
            if name in phases
        )
        starts_ns = [rows[[0, -1], 0] for rows in timed if len(rows) > 1]
        if starts_ns and np.ptp(starts_ns):
            return float(np.min(starts_ns)), float(np.max(starts_ns))
    return None


def _remote_share(run: Run) -> float:
    """Of a training iteration: the waiting for other processes inside its parts, as for a reward in the forward."""
    if TRAIN not in run.phases or not len(series := Series(run, TRAIN)):
        return 0
    hosts = Hosts(series).by_rank.values()
    waits = (each for host in hosts for each in host if each.cause in (LOCK, IO) and each.part not in (OTHER, DATA))
    waiting_ns = sum(each.exposed_ns for each in waits if calls_another_process(each.site))
    return waiting_ns / max(len(hosts) * float(series.time_ns.mean()), 1)


class _Process(NamedTuple):
    run: Run
    rank: int
    share: float  # of the time in which it is busy. NaN if that is unknown
    calls: Array | None  # their intervals, unless it trains
    replaced: tuple[str, ...] = ()  # the runs of the processes whose place it took


def _process(run: Run, record: Record, steady_ns: tuple[float, float], remote_share: float) -> _Process:
    rows, trains = _busy(record), TRAIN in record.phases
    inside_ns = np.diff(np.clip(rows[:, :2], *steady_ns))[:, 0]
    share = (inside_ns * rows[:, 2])[inside_ns > 0].sum() / np.ptp(steady_ns) - remote_share * trains
    return _Process(run, record.rank, float(np.clip(share, 0, 1)), None if trains else rows[:, :2])


def _with_restarts_joined(processes: list[tuple[Record, _Process]]) -> list[_Process]:
    """A process that begins after another of its role has ended takes that one's place."""
    places: list[tuple[int, int, _Process]] = []  # a heap, by when each one's process ended
    for order, (record, own) in enumerate(sorted(processes, key=lambda each: each[0].header.wall_ns)):
        if places and places[0][0] < record.header.wall_ns and places[0][2].run is not own.run:
            *_, old = heapq.heappop(places)
            calls = None if own.calls is None or old.calls is None else np.concatenate([old.calls, own.calls])
            own = own._replace(share=old.share + own.share, calls=calls, replaced=(*old.replaced, old.run.id))
        heapq.heappush(places, (last_line_ns(record), order, own))
    return [each for _, _, each in sorted(places, key=lambda each: each[1])]


class Roles(NamedTuple):
    each: list[Role]  # busiest first
    unexplained_share: float = 0  # of the time, in which no role runs its model
    replaced: frozenset[str] = frozenset()  # the runs whose processes were started again


def _name(record: Record) -> str:
    by_work = "training" if TRAIN in record.phases else INFERENCE if INFERENCE in record.phases else _NO_ROLE
    return record.fact("role", str) or by_work


def roles_of(runs: list[Run]) -> Roles | None:
    """None unless there are several."""
    records = [(run, record, _name(record)) for run in runs for record in run.records]
    if len({name for *_, name in records} - {_NO_ROLE}) < 2:
        return None
    steady_ns, remote_shares = _steady_ns([each[1] for each in records]), {run.id: _remote_share(run) for run in runs}
    processes = collections.defaultdict(list)
    for run, record, name in records:
        unknown = _Process(run, record.rank, np.nan, None)
        processes[name].append(
            (record, _process(run, record, steady_ns, remote_shares[run.id]) if steady_ns else unknown)
        )
    members = {name: _with_restarts_joined(own) for name, own in processes.items()}
    replaced = frozenset(run_id for own in members.values() for each in own for run_id in each.replaced)
    roles = sorted((_role(*each) for each in members.items()), key=lambda each: -(each.busy_share or 0))
    if steady_ns is None or any(each.busy_share is None for each in roles):
        return Roles(roles, replaced=replaced)
    bounding, unexplained_share = _bounding(
        {each.name: each.pacing[0] for each in roles if each.pacing}, members, steady_ns
    )
    return Roles([each._replace(bounds_the_job=each.name == bounding) for each in roles], unexplained_share, replaced)


def _role(name: str, own: list[_Process]) -> Role:
    statuses = [each.run.status for each in own]
    status = next((each for each in _WORST_FIRST if each in statuses), statuses[0])
    role = Role(
        name, len(own), sorted({run_id for each in own for run_id in (*each.replaced, each.run.id)}), status, None
    )
    if np.isnan(share := statistics.fmean(each.share for each in own)):
        return role
    # Ranks that train together wait for each other inside their parts, and then seem busy.
    pacing = (min if any(each.calls is None for each in own) else max)(own, key=lambda each: each.share)
    return role._replace(busy_share=share, pacing=(pacing.share, pacing.run.id, pacing.rank))


def _bounding(
    working: dict[str, float], members: dict[str, list[_Process]], steady_ns: tuple[float, float]
) -> tuple[str | None, float]:
    """The role that holds the job up longest, if that is longer than the share in which none does, and that share.

    A role does so for the share in which it is `working`, or while the trainers wait and any of its processes works.
    """

    def in_calls(processes: list[_Process]) -> float:
        calls = union_of(each.calls for each in processes if each.calls is not None)
        return within_ns(calls, *steady_ns) / float(np.ptp(steady_ns))

    training = min(1, sum(working[name] for name, own in members.items() if any(each.calls is None for each in own)))
    shares = {
        name: max(min(1 - training, in_calls(own)) * bool(training), working[name]) for name, own in members.items()
    }
    unexplained = max(0, 1 - training - in_calls([each for own in members.values() for each in own]))
    bounding = max(shares, key=shares.__getitem__)
    return bounding if shares[bounding] > unexplained else None, unexplained
