"""A job whose processes have roles, such as trainers and rollout workers. Its runs overlap in time."""

from __future__ import annotations

import collections
import contextlib
import statistics

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.jobs.listing import beside, end_ns, role_of, start_ns
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Role
from rankprof.analysis.runs.run import Run
from rankprof.schema import CRASHED, DATA, FINISHED, HUNG, INFERENCE, OTHER, OUT_OF_MEMORY, RUNNING, STOPPED, TRAIN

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


def _busy(record: Record) -> Array:
    """By iteration: its start and end in Unix time, and the share of it that was work.

    A trainer waits for other roles between its parts, or in its loader.
    """
    rows = [np.empty((0, 3))]
    for phase, table in record.phases.items():
        starts_ns, times_ns = (
            table["at_us"] * 1000 + record.header.wall_ns,
            np.fmax(table["device_ns"], table["host_ns"]),
        )
        idle_ns = (table.part_ns(OTHER) + table.part_ns(DATA)) * (phase != INFERENCE)
        busy_ns = table["device_ns"] - np.nan_to_num(idle_ns)
        is_known = ~np.isnan(idle_ns) | (phase == INFERENCE)
        shares = np.where(is_known, np.nan_to_num(busy_ns) / np.maximum(times_ns, 1), np.nan)
        rows.append(np.column_stack([starts_ns, starts_ns + times_ns, shares]))
    return np.concatenate(rows)


def _steady_ns(records: list[Record]) -> tuple[float, float] | None:
    """The trainers' iterations after warm-up, which are whole rounds of the job. Without any, all roles' are used."""
    for phases in ([TRAIN], [phase for record in records for phase in record.phases]):
        tables = [
            (each, table.take(table.timed)) for each in records for name, table in each.phases.items() if name in phases
        ]
        starts_ns = [table["at_us"][[0, -1]] * 1000 + each.header.wall_ns for each, table in tables if len(table) > 1]
        if starts_ns:
            return float(np.min(starts_ns)), float(np.max(starts_ns))
    return None


def _busy_share(record: Record, first_ns: float, last_ns: float) -> float | None:
    rows = _busy(record)
    inside_ns = np.diff(np.clip(rows[:, :2], first_ns, last_ns))[:, 0]
    share = float((inside_ns * rows[:, 2])[inside_ns > 0].sum() / (last_ns - first_ns))
    return None if np.isnan(share) else min(share, 1)


def roles_of(runs: list[Run]) -> list[Role]:
    """Busiest first. It is empty unless there are several."""
    members: dict[str, list[tuple[Run, Record]]] = collections.defaultdict(list)
    for run in runs:
        for record in run.records:
            members[record.fact("role", str) or "no role"].append((run, record))
    if len(members) < 2:
        return []
    steady_ns, roles = _steady_ns([record for run in runs for record in run.records]), []
    for name, own in members.items():
        shares = [
            _busy_share(record, *steady_ns) if steady_ns and steady_ns[1] > steady_ns[0] else None for _, record in own
        ]
        statuses = [run.status for run, _ in own]
        status = next((each for each in _WORST_FIRST if each in statuses), statuses[0])
        known = [each for each in shares if each is not None]
        share = statistics.fmean(known) if len(known) == len(shares) else None
        roles.append(Role(name, len(own), sorted({run.id for run, _ in own}), status, share))
    return sorted(roles, key=lambda each: -(each.busy_share or 0))
