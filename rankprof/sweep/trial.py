"""Runs one config for a few iterations, and keeps how it went."""

from __future__ import annotations

import hashlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Callable, NamedTuple

from rankprof.analysis.runs.folders import Follower, find_runs
from rankprof.analysis.runs.run import Run
from rankprof.files import replace, set_aside
from rankprof.redaction import redact_message, secrets_in
from rankprof.schema import CRASHED, OUT_OF_MEMORY, TRAIN
from rankprof.sweep import supervisor
from rankprof.sweep.kernel_tables import capture_variables, has_answered
from rankprof.sweep.plan import Config, Plan
from rankprof.text import say

OK, FAILED, TIMED_OUT = "ok", "failed", "timed_out"
_RESULT, _LOG = "result.json", "job.log"
# A launcher needs a moment to end the other ranks of a job that has failed. One that takes longer is stuck.
_AFTER_FAILURE_S = 10
_RAN_OUT = re.compile(r"OutOfMemoryError|out of memory|can't allocate memory|MemoryError")


class Trial(NamedTuple):
    asked: str  # a digest of the command, variables and iterations; it stands only as long as those are unchanged
    time_limit_s: float
    status: str
    run: str | None  # its folder, inside the config's
    reason: str
    iterations: int = 0  # that it was asked for, which are more than the plan's if it was among the close leaders


def _digest(asked: object) -> str:
    """The command and its variables may hold secrets, so only this is kept of them."""
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()


def _asked(plan: Plan, config: Config) -> str:
    return _digest([config.command, config.env, plan.iterations, *["capture"] * plan.capture])


def _read_trial(folder: Path) -> Trial | None:
    try:
        return Trial(**json.loads((folder / _RESULT).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _write_trial(folder: Path, trial: Trial) -> None:
    if os.path.lexists(folder / _RESULT) and _read_trial(folder) is None:
        say(set_aside(folder / _RESULT))
    replace(folder / _RESULT, [json.dumps(trial._asdict(), indent=2).encode()])


def runs_of_trials(sweep_folder: Path) -> list[Path]:
    """Those that ended well or ran out of memory."""
    trials = ((path.parent, _read_trial(path.parent)) for path in sorted(sweep_folder.glob(f"*/{_RESULT}")))
    return [
        folder / str(each.run) for folder, each in trials if each and each.run and each.status in (OK, OUT_OF_MEMORY)
    ]


def earlier_trial(plan: Plan, config: Config, folder: Path) -> Trial | None:
    trial = _read_trial(folder)
    if trial is None:
        return None
    if not isinstance(trial.asked, str):  # the file spells them out, which must not stay so
        trial = trial._replace(asked=_digest(trial.asked), reason=redact_message(trial.reason, _secrets(config)))
        _write_trial(folder, trial)
    has_longer = trial.status == TIMED_OUT and trial.time_limit_s != plan.time_limit_s
    lost = trial.status == OK and not find_runs([folder / str(trial.run)], follower=Follower(1)).runs
    return None if trial.asked != _asked(plan, config) or has_longer or lost else trial


def run_trial(
    plan: Plan, config: Config, iterations: int, folder: Path, lock: int, tell: Callable[[int, float], None]
) -> Trial:
    """`tell` is given the iterations so far and the seconds taken. The job holds the `lock` until it is gone."""
    runs = folder.resolve() / f"attempt-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    runs.mkdir(parents=True)
    env = {
        **os.environ,
        **config.env,
        "RANKPROF": "1",
        "RANKPROF_DIR": str(runs),
        "RANKPROF_CONFIG": config.layout.label,
    }
    env.update(capture_variables(iterations, env) if plan.capture else {})
    follower, began, failed_at = Follower(keep=iterations + 8), time.monotonic(), None
    with (runs / _LOG).open("wb") as log:
        job = subprocess.Popen(
            [sys.executable, "-m", supervisor.__name__, *config.command],
            cwd=plan.folder,
            env=env,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            start_new_session=True,
        )
    with job:  # leaving closes its input, and waits
        while True:
            status, taken_s = job.poll(), time.monotonic() - began
            run = next(iter(find_runs([runs], follower=follower).runs), None)
            done = 0 if run is None else _timed_iterations(run)
            tell(min(done, iterations), taken_s)
            failing = run is not None and run.status in (CRASHED, OUT_OF_MEMORY)
            failed_at = (failed_at or taken_s) if failing else None
            stuck = failed_at is not None and taken_s > failed_at + _AFTER_FAILURE_S
            has_all = done >= iterations and (not plan.capture or has_answered(run))
            if status is not None or (has_all and not failing) or stuck or taken_s > plan.time_limit_s:
                break
            time.sleep(0.2)
    outcome = _judge(plan, config, run, done, status, runs / _LOG)
    path = None if run is None else str(run.records[0].path.parent.relative_to(runs.parent))
    trial = Trial(_asked(plan, config), plan.time_limit_s, outcome[0], path, outcome[1], iterations)
    _write_trial(folder, trial)
    return trial


def _secrets(config: Config) -> list[str]:
    return secrets_in({**os.environ, **config.env}, config.command)


def _timed_iterations(run: Run) -> int:
    """On the rank that has fewest."""
    counts = [{phase: int(table.timed.sum()) for phase, table in record.phases.items()} for record in run.records]
    phases = [TRAIN] if TRAIN in run.phases else run.phases
    return 0 if run.missing_ranks else max((min(each.get(phase, 0) for each in counts) for phase in phases), default=0)


def _judge(
    plan: Plan, config: Config, run: Run | None, done: int, exit_status: int | None, log: Path
) -> tuple[str, str]:
    """The run is as it stood before the job was stopped."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 20)))
        said = file.read().decode(errors="replace")
    failed = bool(exit_status) or (run is not None and run.status in (CRASHED, OUT_OF_MEMORY))
    where = f"see {log}"
    if failed and ((run is not None and run.status == OUT_OF_MEMORY) or _RAN_OUT.search(said)):
        return OUT_OF_MEMORY, where
    if failed:
        errors = [each.error for each in run.outcome.first if each.error] if run is not None else []
        errors += re.findall(r"\b(?!ChildFailed)\w*(?:Error|Exception|error): .*", said)
        cause = redact_message(errors[0], _secrets(config)) if errors else f"exit status {exit_status}"
        return FAILED, f"{cause.splitlines()[0][:160]}; {where}"
    if run is not None and run.label.contradiction:
        return FAILED, f"the label contradicts the job: {run.label.contradiction}; {where}"
    if done >= plan.iterations or (exit_status == 0 and done):
        return OK, "" if done >= plan.iterations else f"it ended after {done} timed iterations"
    if exit_status is None:
        return TIMED_OUT, f"{done} timed iterations in {plan.time_limit_s:g} s; {where}"
    return FAILED, f"it ended with no iteration timed on every rank; {where}"
