"""Where the wall time of all a job's attempts went."""

from __future__ import annotations

import collections
import contextlib
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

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


def _began_again(attempts: list[RunTimes], place: int) -> bool:
    """Only `torch.load` reads an optimizer's state back. A file from before the job, such as a base model, has none."""
    later, earlier = attempts[place], attempts[:place]
    loaded_nothing = later.loads.is_whole and all(ns < attempts[0].start_ns for ns in later.loads.files_ns)
    has_checkpoints = any(each.saves_its_optimizer for each in earlier)
    return has_checkpoints and loaded_nothing and later.iterations > 0


def _source(attempts: list[RunTimes], place: int) -> tuple[int, float] | None:
    """The earlier attempt from which that one went on, and the time in it, if what it loaded shows them."""
    for source_ns in WAYS_TO_A_SOURCE:
        for source in reversed(range(place)):
            if (ns := source_ns(attempts[source], attempts[place].loads)) is not None:
                return source, ns
    return None


def _resumed_unseen(attempts: list[RunTimes], saved: list[Checkpoints], place: int) -> bool:
    """Whether that attempt restored an optimizer, though no checkpoint of the job was seen to be saved."""
    loads = attempts[place].loads
    if not place or not loads.has_optimizer or attempts[0].loads.has_optimizer or _source(attempts, place):
        return False
    return not any(each.saves for each in saved) and attempts[place - 1].iterations > 0


def _kept_until_ns(attempts: list[RunTimes], saved: list[Checkpoints]) -> list[float]:
    """Unless a later attempt shows where it resumed, that is taken to be the last checkpoint."""
    kept_ns = [own.last_ns if each.has_failed else math.inf for each, own in zip(attempts, saved)]
    for place in range(len(attempts)):
        if (resumed := _source(attempts, place)) is not None:
            source, ns = resumed
            kept_ns[source:place] = ns, *[-math.inf] * (place - source - 1)
        elif _resumed_unseen(attempts, saved, place):
            kept_ns[place - 1] = math.inf
        elif _began_again(attempts, place):
            kept_ns[:place] = [-math.inf] * place
    return kept_ns


def _doubts(attempts: list[RunTimes], saved: list[Checkpoints]) -> Iterator[str]:
    """Each is a reason why more work may have been lost than is shown."""
    for place in (place for place in range(len(attempts)) if _source(attempts, place) is None):
        if _resumed_unseen(attempts, saved, place):
            yield (
                f"Attempt {place + 1} resumed from a checkpoint that rankprof did not see being saved. "
                "So the work that was lost before it is not known, and counts as training."
            )
        elif (
            attempts[place].iterations
            and any(each.saves for each in saved[:place])
            and not _began_again(attempts, place)
        ):
            yield (
                f"rankprof did not see which checkpoint attempt {place + 1} loaded, and takes it to be the last. "
                "If it was an older one, more work was lost than is shown."
            )


def _notes_on_lost_work(attempts: list[RunTimes], saved: list[Checkpoints], kept_ns: list[float]) -> Iterator[str]:
    for place in (place for place in range(len(attempts)) if _source(attempts, place) is None):
        if _began_again(attempts, place) and not _resumed_unseen(attempts, saved, place):
            yield f"Attempt {place + 1} loaded none of the job's checkpoints, so the work before it was lost."
    for number, (each, own, ns) in enumerate(zip(attempts, saved, kept_ns), 1):
        if each.iterations and ns == -math.inf and not own.saves:
            yield f"Attempt {number} was not seen to save a checkpoint, so all its work counts as lost."


def _goodput(runs: list[RunTimes], notes: list[str]) -> Goodput:
    # A job that saves its optimizer's state does not resume from weights alone, such as those of its best model.
    need_optimizer = any(each.saves_its_optimizer for each in runs)
    attempts, saved = [], [each.saved.with_optimizer() if need_optimizer else each.saved for each in runs]
    kept_ns = _kept_until_ns(runs, saved)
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
    doubts = list(_doubts(runs, saved))
    notes += *doubts, *_notes_on_lost_work(runs, saved, kept_ns)
    return Goodput(attempts, totals_ns, recurring, _advice(runs, saved, totals_ns), notes, bool(doubts))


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
