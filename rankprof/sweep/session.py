"""Goes through a plan's configs, taking up where an earlier sweep left off, and joins their files."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rankprof.analysis.folders import find_runs
from rankprof.analysis.results import results_of
from rankprof.analysis.sweep_results import Standing, measured
from rankprof.commands import BadInput
from rankprof.export import lay_out, write
from rankprof.exporters import sweep_results as forms
from rankprof.sweep.plan import Plan
from rankprof.sweep.trial import OK, Trial, earlier_trial, run_trial
from rankprof.text import say

_BAR = 20
_LOCK_WAIT_S = 25  # an interrupted sweep's job is gone by then


def sweep(plan: Plan, folder: Path, retry: bool) -> list[Standing]:
    trials: dict[str, Trial] = {}
    with _locked(folder) as lock:
        for done, config in enumerate(plan.configs):
            trial, how = earlier_trial(plan, config, folder / config.label), ", from before"
            if trial is None or (retry and trial.status != OK):
                tell = functools.partial(_show_bar, plan, done)
                trial, how = run_trial(plan, config, folder / config.label, lock, tell), ""
                _clear_bar()
            trials[config.label] = trial
            say(f"[{done + 1}/{len(plan.configs)}] {config.label}: {trial.status}{how}")
        return _join(trials, folder)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        deadline = time.monotonic() + _LOCK_WAIT_S
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise BadInput(f"another sweep is using {folder}") from None
                time.sleep(0.2)
                continue
            except OSError:  # some shared file systems have no locks
                pass
            break
        yield file.fileno()


def _show_bar(plan: Plan, done: int, iterations: int, taken_s: float) -> None:
    if sys.stderr.isatty():
        filled = round(_BAR * (done + iterations / plan.iterations) / len(plan.configs))
        progress = f"{iterations}/{plan.iterations} iterations, {taken_s:.0f} of {plan.time_limit_s:g} s"
        line = f"[{'#' * filled:-<{_BAR}}] {done + 1}/{len(plan.configs)} {plan.configs[done].label}: {progress}"
        print(f"\r\x1b[K{line[: (os.get_terminal_size(2).columns or 80) - 1]}", end="", file=sys.stderr, flush=True)


def _clear_bar() -> None:
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr)


def _join(trials: dict[str, Trial], folder: Path) -> list[Standing]:
    """The peak of a config that failed is not its peak, so it is in no table of the source's."""
    standings, every = [], []
    for label, trial in trials.items():
        standings.append(Standing(label, trial.status, trial.reason))
        for run in find_runs([folder / label / str(trial.run)]).runs[:1] if trial.status == OK else ():
            every.append(results_of(run))
            standings[-1] = measured(standings[-1], every[-1])
    for note in write({**lay_out(every).files, Path(forms.NAME): forms.csv(standings)}, folder):
        say(note)
    return standings
