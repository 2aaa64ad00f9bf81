"""Goes through a plan's configs, taking up where an earlier sweep left off, and joins their files."""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from rankprof.analysis.comparing.sweep import NOT_RUN, ConfigResult, SweepReport, judge
from rankprof.analysis.figures.engine import figures_of
from rankprof.analysis.report import Report
from rankprof.analysis.runs.folders import find_runs
from rankprof.analysis.wording import counted
from rankprof.commands import BadInput
from rankprof.commands.long_work import progress_bar
from rankprof.export import lay_out, write
from rankprof.exporters.files import sweep_csv
from rankprof.sweep.budget import Budget
from rankprof.sweep.kernel_tables import kernel_files
from rankprof.sweep.plan import Config, Plan
from rankprof.sweep.trial import OK, Trial, earlier_trial, run_trial
from rankprof.text import say

_LOCK_WAIT_S = 25  # an interrupted sweep's job is gone by then
_LONGER = 4  # times as many iterations, in each further round


def sweep(plan: Plan, folder: Path, limit_bytes: int | None, retry: bool, budget: int | None = None) -> SweepReport:
    """Runs every config, and then the leaders for longer until they part. With a budget, it runs some, once each."""
    with _locked(folder) as lock:
        if budget is None:
            trials = _run_all(plan, folder, lock, retry)
        else:
            trials = _run_some(plan, folder, lock, retry, limit_bytes, budget)
        while True:
            reports = {label: report for label, trial in trials.items() if (report := _report(trial, folder / label))}
            results = [_result(config, trials, reports) for config in plan.configs]
            judged = judge(results, limit_bytes)
            longer = [
                (config, wanted)
                for config, result in zip(plan.configs, results)
                if config.layout in judged.close
                and (wanted := _more_iterations(plan, trials[config.layout.label], result))
            ]
            if not longer or budget is not None:
                break
            for config, wanted in longer:
                say(f"{config.layout.label} is too close to call, so it runs again for {wanted} iterations")
                trials[config.layout.label] = _run(plan, config, wanted, folder, lock)
        files = {**lay_out(list(reports.values())).files, Path(sweep_csv.NAME): sweep_csv.render(judged)}
        files.update(kernel_files([folder / label / str(trials[label].run) for label in reports], plan.capture))
        for note in write(files, folder):
            say(note)
    return judged


def _run_all(plan: Plan, folder: Path, lock: int, retry: bool) -> dict[str, Trial]:
    trials = {}
    for done, config in enumerate(plan.configs, 1):
        label = config.layout.label
        trial, how = _standing_trial(plan, config, folder, retry), ", from before"
        if trial is None:
            trial, how = _run(plan, config, plan.iterations, folder, lock), ""
        trials[label] = trial
        say(f"[{done}/{len(plan.configs)}] {label}: {trial.status}{how}")
    return trials


def _run_some(plan: Plan, folder: Path, lock: int, retry: bool, limit_bytes: int | None, most: int) -> dict[str, Trial]:
    earlier = {config.layout.label: _standing_trial(plan, config, folder, retry) for config in plan.configs}
    trials = {label: trial for label, trial in earlier.items() if trial is not None}
    if trials:
        say(f"the budget includes {counted(len(trials), 'config')} from before")
    budget = Budget(plan, folder, limit_bytes, trials)
    for config in budget.configs(most):
        label = config.layout.label
        trials[label] = _run(plan, config, plan.iterations, folder, lock)
        say(f"[{len(trials)}/{most}] {label}: {trials[label].status}")
    reasons = budget.reasons()
    return {label: trials.get(label) or Trial("", 0, NOT_RUN, None, reasons.get(label, "")) for label in earlier}


def _standing_trial(plan: Plan, config: Config, folder: Path, retry: bool) -> Trial | None:
    trial = earlier_trial(plan, config, folder / config.layout.label)
    return None if trial is None or (retry and trial.status != OK) else trial


def _run(plan: Plan, config: Config, iterations: int, folder: Path, lock: int) -> Trial:
    with progress_bar() as bar:
        task, label = bar.add_task("", total=iterations), config.layout.label

        def tell(done: int, taken_s: float) -> None:
            bar.update(
                task, description=f"{label}, {taken_s:.0f} of {plan.time_limit_s:g} s", completed=done, refresh=True
            )

        return run_trial(plan, config, iterations, folder / label, lock, tell)


def _report(trial: Trial, folder: Path) -> Report | None:
    """The peak of a config that failed is not its peak, so it is in no table of the source's."""
    return next(map(figures_of, find_runs([folder / str(trial.run)]).runs), None) if trial.status == OK else None


def _result(config: Config, trials: dict[str, Trial], reports: dict[str, Report]) -> ConfigResult:
    label = config.layout.label
    result = ConfigResult(config.layout, trials[label].status, trials[label].reason)
    return result.measured(reports[label]) if label in reports else result


def _more_iterations(plan: Plan, trial: Trial, result: ConfigResult) -> int:
    """Zero if it has had the most, or if its job ended or ran out of time before it had what was asked."""
    asked, done = max(trial.iterations, plan.iterations), result.phase.iterations if result.phase else 0
    return min(_LONGER * done, plan.max_iterations) if asked <= done < plan.max_iterations else 0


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
