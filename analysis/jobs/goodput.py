"""Where the wall time of all a job's attempts went."""

from __future__ import annotations

import collections
import contextlib
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from rankprof.analysis.jobs.attempts import WAYS_TO_A_SOURCE, RunTimes, attempts_up_to, blocking_ns, trains
from rankprof.analysis.jobs.checkpoints import Checkpoints
from rankprof.analysis.jobs.listing import listed_in
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.readers.decoder import RecordError
from rankprof.analysis.report import WALL_SHARES, Attempt, CheckpointAdvice, Goodput
from rankprof.analysis.wording import counted
from rankprof.schema import RECORD_PATTERN


def goodput_in(path: Path, mapper: Mapper) -> Goodput:
    """Of the job that trained last in a folder of runs, or of the job that a run belongs to, up to that run."""
    notes: list[str] = []
    every = listed_in(path, notes)
    if not every:
        raise RecordError(
            notes[0] if notes else f"{path} holds no rankprof record ({RECORD_PATTERN}), and no folder of them"
        )
    for listed in reversed([each for each in every if each.folder == path.resolve()] or every):
        with contextlib.suppress(RecordError):
            if trains(run := listed.open(mapper)):
                last = RunTimes(run)
                del run
                attempts = attempts_up_to(last, every, lambda each: each.open(mapper))
                if others := len(every) - len(attempts):
                    notes.append(f"{counted(others, 'other run')} in the folder did not train as part of this job.")
                return _goodput(attempts, [*notes, *(text for each in attempts for text in each.damage)])
    raise RecordError(f"no run in {path} trained, so there is no goodput; rankprof list shows the runs")


class _Start(NamedTuple):
    """From where an attempt went on."""

    source: int | None = None  # an earlier attempt, if it is known. The work of any between the two is lost
    kept_ns: float = -math.inf  # so is the source's own work after this time
    note: str | None = None
    is_in_doubt: bool = False  # more work may have been lost than is shown


def _start_of(attempts: list[RunTimes], saved: list[Checkpoints], place: int) -> _Start:
    this, earlier, name = attempts[place], attempts[:place], f"Attempt {place + 1}"
    for source_ns in WAYS_TO_A_SOURCE:
        for source in reversed(range(place)):
            if (ns := source_ns(attempts[source], this.loads)) is not None:
                return _Start(source, ns)
    has_resumed = earlier and earlier[-1].iterations and this.loads.has_optimizer and not earlier[0].loads.has_optimizer
    if has_resumed and not any(each.saves for each in saved):
        unknown = "So the work that was lost before it is not known, and counts as training."
        note = f"{name} resumed from a checkpoint that rankprof did not see being saved. {unknown}"
        return _Start(place - 1, math.inf, note, is_in_doubt=True)
    if not this.iterations or not any(each.saves for each in saved[:place]):
        return _Start()
    # Only `torch.load` reads an optimizer's state back. A file from before the job, such as a base model, has none.
    loaded_nothing = this.loads.is_whole and all(ns < attempts[0].start_ns for ns in this.loads.files_ns)
    if loaded_nothing and any(each.saves_its_optimizer for each in earlier):
        return _Start(0, -math.inf, f"{name} loaded none of the job's checkpoints, so the work before it was lost.")
    unseen = f"rankprof did not see which checkpoint {name.lower()} loaded, and takes it to be the last."
    return _Start(note=f"{unseen} If it was an older one, more work was lost than is shown.", is_in_doubt=True)


def _kept_until_ns(attempts: list[RunTimes], saved: list[Checkpoints], starts: list[_Start]) -> list[float]:
    """Unless a later attempt shows where it resumed, that is taken to be the last checkpoint."""
    kept_ns = [own.last_ns if each.has_failed else math.inf for each, own in zip(attempts, saved)]
    for place, start in enumerate(starts):
        if start.source is not None:
            kept_ns[start.source : place] = start.kept_ns, *[-math.inf] * (place - start.source - 1)
    return kept_ns


def _goodput(runs: list[RunTimes], notes: list[str]) -> Goodput:
    # A job that saves its optimizer's state does not resume from weights alone, such as those of its best model.
    need_optimizer = any(each.saves_its_optimizer for each in runs)
    attempts, saved = [], [each.saved.with_optimizer() if need_optimizer else each.saved for each in runs]
    starts = [_start_of(runs, saved, place) for place in range(len(runs))]
    kept_ns = _kept_until_ns(runs, saved, starts)
    for each, until_ns, following in zip(runs, kept_ns, [*runs[1:], None]):
        times_ns = each.divided(until_ns, math.inf if following is None else following.start_ns - each.start_ns)
        attempts.append(
            Attempt(each.run_id, each.status, each.start_ns, each.iterations, times_ns, each.ended_by, each.hosts)
        )
    totals_ns = {name: sum(each.times_ns[name] for each in attempts) for name in WALL_SHARES}
    wall_ns = runs[-1].start_ns - runs[0].start_ns + runs[-1].wall_ns
    totals_ns["between_attempts"] = max(0, wall_ns - sum(totals_ns.values()))
    hosts = collections.Counter(host for each in attempts for host in each.hosts)
    recurring = {host: count for host, count in hosts.most_common() if count > 1}
    notes += filter(None, (each.note for each in starts))
    notes += (
        f"Attempt {number} was not seen to save a checkpoint, so all its work counts as lost."
        for number, (each, own, ns) in enumerate(zip(runs, saved, kept_ns), 1)
        if each.iterations and ns == -math.inf and not own.saves
    )
    is_upper_bound = any(each.is_in_doubt for each in starts)
    return Goodput(attempts, totals_ns, recurring, _advice(runs, saved, totals_ns), notes, is_upper_bound)


def _advice(runs: list[RunTimes], saved: list[Checkpoints], times_ns: dict[str, float]) -> CheckpointAdvice | None:
    """A failure loses half an interval on average, so Young's is the best: sqrt(2 x cost x time to failure)."""
    failures, checkpoints = sum(each.has_failed for each in runs), sum(len(each.rows) for each in saved)
    training_ns = times_ns["training"] + times_ns["lost_work"]
    saving_ns = sum(blocking_ns(each.saves) for each in saved)
    if not (failures and checkpoints and training_ns and saving_ns):
        return None
    cost_ns, to_failure_ns = saving_ns / checkpoints, training_ns / failures
    # What an attempt ran after its last checkpoint is no whole interval.
    gaps = [row - before for each in saved for before, row in zip(each.rows, each.rows[1:])]
    gap = statistics.median(gaps or [row for each in saved for row in each.rows])
    best_ns = math.sqrt(2 * cost_ns * to_failure_ns)
    least_overhead = cost_ns / best_ns + best_ns / 2 / to_failure_ns
    return CheckpointAdvice(
        cost_ns,
        gap * training_ns / sum(each.iterations for each in runs),
        best_ns,
        1 - times_ns["training"] / (training_ns + saving_ns),
        least_overhead / (1 + least_overhead),
    )
