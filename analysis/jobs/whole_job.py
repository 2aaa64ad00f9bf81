"""Adds to a run's report what lies outside its iterations: its wall time, its earlier attempts, and the other roles."""

from __future__ import annotations

import shlex

from rankprof.analysis.findings import post_mortem
from rankprof.analysis.jobs.attempts import RunTimes, attempts_up_to
from rankprof.analysis.jobs.listing import Listed, beside, role_of, start_ns
from rankprof.analysis.jobs.roles import Roles, roles_of
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.report import Diagnosis, Report
from rankprof.analysis.runs.run import Run
from rankprof.analysis.wording import counted, listed
from rankprof.schema import FINISHED, TRAIN

_MOST_LOOKED_AT = 20  # earlier runs
_MOST_BYTES = 20e6  # of an earlier run. Of a larger one, only one rank is read
_OF_WAITING = ("host_bound", "data_loading", "spike", "drift")  # what a trainer's wait for another role looks like
_LEAST_IDLE_SHARE, _MOST_UNEXPLAINED_SHARE = 0.1, 0.3
_PLAINLY_BUSIER = 1.25
_MOST_NAMED = 4  # roles
UNFINISHED = "did not finish"


def main_run(runs: list[Run]) -> Run:
    """The last to begin of those that train, if any does."""
    return max((run for run in runs if TRAIN in run.phases), key=start_ns, default=runs[0])


def with_whole_job(report: Report, run: Run, side_by_side: list[Run], mapper: Mapper) -> Report:
    if TRAIN in run.phases:
        report = _with_attempts(report, run, mapper)
    if (roles := roles_of(side_by_side)) and report.diagnosis is not None:
        report = report._replace(roles=roles.each, diagnosis=_with_roles(report.diagnosis, run, side_by_side, roles))
    return report


def _with_attempts(report: Report, run: Run, mapper: Mapper) -> Report:
    in_part = set()

    def read(each: Listed) -> Run:
        if sum(file.stat().st_size for file in each.files) > _MOST_BYTES and len(each.files) > 1:
            in_part.add(each.header.run_id)
        return each.open(mapper, only_one_rank=each.header.run_id in in_part)

    own = RunTimes(run)
    before = [each for each in beside(run) if each.header.wall_ns < own.start_ns][-_MOST_LOOKED_AT:]
    earlier = [
        (each.run_id, UNFINISHED if each.run_id in in_part and each.status != FINISHED else each.status)
        for each in attempts_up_to(own, before, read)[:-1]
    ]
    folder = shlex.quote(str(run.records[0].path.parent.parent))
    statuses = listed([status.replace("_", " ") for _, status in earlier])
    count = counted(len(earlier), "earlier attempt")
    note = f"This job had {count} ({statuses}). To see what that cost, run: rankprof goodput {folder}"
    notes = [*[note] * bool(earlier), *report.notes]
    return report._replace(wall_ns=own.divided() if own.iterations else None, earlier_attempts=earlier, notes=notes)


def _with_roles(diagnosis: Diagnosis, run: Run, runs: list[Run], roles: Roles) -> Diagnosis:
    if any(True for _ in post_mortem.find(run)):
        return diagnosis
    failures = [(other, each.words().problem) for other in runs for each in post_mortem.find(other)]
    for other, problem in failures:
        if other.id not in roles.replaced:
            verdict = f"Role {role_of(other)} failed, in run {other.id}. {problem}"
            return diagnosis._replace(verdict=verdict, is_healthy=False)
    if any(role.busy_share is None for role in roles.each):
        return diagnosis
    own = next(role for role in roles.each if run.id in role.run_ids)
    is_waiting = (own.busy_share or 0) < 1 - _LEAST_IDLE_SHARE and roles.unexplained_share < _MOST_UNEXPLAINED_SHARE
    findings = [each for each in diagnosis.findings if not (is_waiting and each.kind in _OF_WAITING)]
    restarts = [
        f"Role {role_of(other)} failed in run {other.id}, and was started again. {problem}"
        for other, problem in failures
    ]
    verdict = " ".join([_bottleneck(roles), *restarts[:1], *(each.message for each in findings[:1])])
    return diagnosis._replace(verdict=verdict, findings=findings, is_healthy=diagnosis.is_healthy and not restarts)


def _bottleneck(roles: Roles) -> str:
    bounding = next((each for each in roles.each if each.bounds_the_job), None)
    if bounding is None or bounding.busy_share is None or bounding.pacing is None:
        return (
            f"No role's model is the bottleneck, since none is running for {roles.unexplained_share:.0%} of the time. "
            "That time goes to code outside the models, or to a process that has no record."
        )
    rest = [each for each in roles.each if each is not bounding][:_MOST_NAMED]
    idle = (f"{each.name} is idle for {1 - (each.busy_share or 0):.0%}" for each in rest)
    shares = [f"it is busy for {bounding.busy_share:.0%} of the time", *idle]
    text = f"Role {bounding.name} is the bottleneck: {', '.join(shares[:-1])}, and {shares[-1]}."
    most, run_id, rank = bounding.pacing
    if most > _PLAINLY_BUSIER * bounding.busy_share:
        text += f" Its busiest process, rank {rank} of run {run_id}, is busy for {most:.0%}."
    return text
