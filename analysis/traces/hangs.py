"""Finds the ranks that stopped first, from Flight Recorder's dumps: others wait for them, and they wait for nobody."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rankprof.analysis.report import Finding
from rankprof.analysis.traces.dumps import Dump, Group, Operation
from rankprof.analysis.traces.findings import finding_of
from rankprof.analysis.wording import duration_text, line_text, ranks

_MOST_LISTED = 3
_UNNAMED = "Operations had not finished when the dumps were written, but no rank can be named: {}."
_CHECK_ORDER = "Check the network, and that all ranks issue the same collectives in the same order."


class Wait(NamedTuple):
    rank: int
    operation: Operation
    absent: frozenset[int]  # the members that never issued it


class Job:
    def __init__(self, dumps: Sequence[Dump]) -> None:
        self.dumps = {each.rank: each for each in dumps}
        self._groups: dict[str, Group] = {}
        self._users: dict[str, set[int]] = collections.defaultdict(set)
        self._latest: dict[tuple[int, str], int] = {}  # by rank and group, the last collective among its entries
        self._with_transfers = {each.group for dump in dumps for each in dump.operations if each.sequence is None}
        for dump in dumps:
            self._groups.update(
                {name: each for name, each in dump.groups.items() if each.ranks or name not in self._groups}
            )
            for each in dump.operations:
                self._users[each.group].add(dump.rank)
                if each.sequence is not None:
                    self._latest[dump.rank, each.group] = max(
                        each.sequence, self._latest.get((dump.rank, each.group), 0)
                    )
        self.ranks = set(self.dumps).union(*(each.ranks for each in self._groups.values()))
        self.missing = sorted(self.ranks - set(self.dumps))
        self._absent: dict[tuple[str, int | None, bool], frozenset[int]] = {}
        self.pending = self._pending()

    def members(self, group: str) -> Sequence[int]:
        """Some versions list no ranks for the default group."""
        own = self._groups[group]
        return own.ranks or sorted(self.ranks if own.description == "default_pg" else self._users[group])

    def describe(self, operation: Operation) -> str:
        number, description = operation.sequence, self._groups[operation.group].description[:80]
        name = operation.name if number is None else f"{operation.name} number {number}"
        group = operation.group[:40] + (f" ({description})" if description not in ("", "undefined") else "")
        return f"{name} of group {group}"

    def absent_from(self, operation: Operation, surely: bool = False) -> frozenset[int]:
        """The members with a dump that never issued this collective. Unless `surely`, also those that do not say."""
        group, sequence, _ = key = *operation[:2], surely
        if key not in self._absent:
            issued = ((rank, self._issued(rank, group)) for rank in self.members(group) if rank in self.dumps)
            self._absent[key] = frozenset(
                rank for rank, last in issued if (not surely if last is None else last < (sequence or 0))
            )
        return self._absent[key]

    def _issued(self, rank: int, group: str) -> int | None:
        # In a group with sends and receives, the counter may be theirs.
        counted = None if group in self._with_transfers else self.dumps[rank].issued.get(group)
        return self._latest.get((rank, group), counted)

    def _unfinished(self) -> dict[int, list[Operation]]:
        """If a group batches its sends and receives, then so do the groups that have the same description."""
        every = (each for dump in self.dumps.values() for each in dump.operations)
        batching = {self._groups[each.group].description for each in every if each.is_batched and each.sequence is None}

        def is_done(operation: Operation) -> bool:
            return operation.is_done or (
                operation.may_be_done and self._groups[operation.group].description in batching
            )

        unfinished = {
            rank: [each for each in dump.operations if not is_done(each)] for rank, dump in self.dumps.items()
        }
        for rank, dump in self.dumps.items():  # a backend may retire an operation that has timed out
            unfinished[rank] += (
                each for each in dump.operations[-1:] if each.is_done and each.sequence and self.absent_from(each)
            )
        return unfinished

    def _pending(self) -> dict[int, list[Operation]]:
        """A rank whose device has failed sees no operation finish. It is not stuck in one that a peer finished."""
        unfinished = self._unfinished()
        stuck = collections.Counter(key for own in unfinished.values() for key in {each[:2] for each in own})
        sizes = {group: len(self.dumps.keys() & self.members(group)) for group in self._users}

        def lacks_a_member(operation: Operation) -> bool:
            return operation.sequence is not None and bool(self.absent_from(operation, surely=True))

        def peer_has_finished(operation: Operation) -> bool:
            if operation.sequence is None or lacks_a_member(operation):
                return False
            return stuck[operation[:2]] + len(self.absent_from(operation)) < sizes[operation.group]

        pending = {}
        for rank, own in unfinished.items():
            last = max((place for place, each in enumerate(own) if peer_has_finished(each)), default=-1)
            pending[rank] = [each for place, each in enumerate(own) if place > last or lacks_a_member(each)]
        return pending

    def peer_of(self, operation: Operation) -> int | None:
        members = self._groups[operation.group].ranks
        return members[operation.peer] if operation.peer is not None and operation.peer < len(members) else None

    def waits(self) -> Iterator[Wait]:
        """Each rank's, oldest first."""
        posted = {(rank, self.peer_of(each), each.name) for rank, own in self.pending.items() for each in own}
        for rank, own in sorted(self.pending.items()):
            for each in own:
                if each.sequence is not None:
                    absent = self.absent_from(each)
                else:
                    peer, answer = self.peer_of(each), "recv" if each.name == "send" else "send"
                    is_absent = peer in self.dumps and (peer, rank, answer) not in posted
                    absent = frozenset([peer] if is_absent and peer is not None else [])
                if absent:
                    yield Wait(rank, each, absent)

    def waits_for_missing(self) -> Iterator[Wait]:
        for rank, own in sorted(self.pending.items()):
            for each in own[:1]:
                others = self.members(each.group) if each.sequence is not None else [self.peer_of(each)]
                if absent := frozenset(self.missing).intersection(others):
                    yield Wait(rank, each, absent)


def find_hang(job: Job) -> Finding | None:
    if not any(job.pending.values()):
        return None
    if any(each.has_unmarked_restart for each in job.dumps.values()):
        why = "the job seems to have restarted, and without pg_status its old operations look like new ones"
        unfinished = next(own[0] for _, own in sorted(job.pending.items()) if own)
        return _finding(job, [], _UNNAMED.format(why), [], unfinished, _CHECK_ORDER)
    waits = list(job.waits())
    awaited = set[int]().union(*{each.absent for each in waits})
    # A rank that is inside an operation is held up by something, even if its peers have all issued that one.
    first, how = sorted(rank for rank in awaited if not job.pending[rank]), "stopped first"
    if not first and 0 < len(job.missing) <= len(job.dumps):
        waits = list(job.waits_for_missing()) or waits
        first, how = sorted(set(job.missing) & set[int]().union(*{each.absent for each in waits})), "left no dump"
    if not first and (stalled := _stalled_device(job)) is not None:
        return stalled
    if not first and not job.missing:
        first, how = sorted(awaited - {each.rank for each in waits}), "stopped first"
    direct = [each for each in waits if each.absent.intersection(first)]
    if not direct:
        return _without_culprit(job)
    # Each rank's oldest wait is where it is stuck. A collective tells more than a send or a receive.
    oldest = {each.rank: each for each in reversed(direct)}
    waiters = collections.defaultdict(list)
    for rank, wait in sorted(oldest.items()):
        waiters[job.describe(wait.operation), wait.absent.intersection(first)].append(rank)
    ordered = sorted(waiters.items(), key=lambda pair: (oldest[pair[1][0]].operation.sequence is None, -len(pair[1])))
    evidence = [
        f"{_subject(own)} waited for {ranks(absent)} in {what}." for (what, absent), own in ordered[:_MOST_LISTED]
    ]
    shown = {rank for _, own in ordered[:_MOST_LISTED] for rank in own}
    if rest := {rank for rank in job.pending if job.pending[rank]} - shown - set(first):
        evidence.append(f"{_subject(rest)} waited in other operations.")
    operation = oldest[ordered[0][1][0]].operation
    problem = f"The job hung: {ranks(first)} {how}, and never joined {job.describe(operation)}."
    return _finding(job, first, problem, evidence, operation, _look_at(first))


def _subject(numbers: Iterable[int]) -> str:
    return ranks(numbers).capitalize()


def _look_at(first: list[int]) -> str:
    whose = "its host and its device" if len(first) == 1 else "their hosts and their devices"
    return f"Read the log of {ranks(first)}, and check {whose}."


def _stalled_device(job: Job) -> Finding | None:
    """All members issued a collective, but the devices of some are stuck in the work before it."""
    oldest = {rank: own[0] for rank, own in sorted(job.pending.items()) if own and own[0].sequence is not None}
    started = {each[:2] for each in oldest.values() if each.has_started}
    late = [rank for rank, each in oldest.items() if each[:2] in started and not each.has_started]
    if not (first := [rank for rank in late if not any(each.has_started for each in job.pending[rank])]):
        return None
    operation = oldest[first[0]]
    waiting = [rank for rank, each in oldest.items() if each[:2] == operation[:2] and each.has_started]
    problem = f"The job hung: the device of {ranks(first)} stopped first, and never began {job.describe(operation)}."
    evidence = [f"{_subject(waiting)} began it, and waited."]
    return _finding(job, first, problem, evidence, oldest[waiting[0]], _look_at(first))


def _without_culprit(job: Job) -> Finding:
    stuck = collections.defaultdict(list)
    for rank, own in sorted(job.pending.items()):
        for each in own[:1]:
            stuck[each.group, each.sequence, each.name].append(rank)
    ordered = [(job.pending[own[0]][0], own) for own in sorted(stuck.values(), key=len, reverse=True)]
    evidence = [f"{_subject(own)} waited in {job.describe(each)}." for each, own in ordered[:_MOST_LISTED]]
    operation, most = ordered[0]
    odd = sorted(rank for each, own in ordered[1:] if each.sequence and each[:2] == operation[:2] for rank in own)
    if odd and len(odd) < len(most):
        problem = f"The job hung: {ranks(odd)} issued another collective in place of {job.describe(operation)}."
        advice = f"Find the branch of the code that only {ranks(odd)} took."
        return _finding(job, odd, problem, evidence, operation, advice)
    why = "too many dumps are missing" if job.missing else "every rank that is waited for is itself waiting"
    problem = _UNNAMED.format(why)
    return _finding(job, [], problem, evidence, operation, _CHECK_ORDER)


def _finding(job: Job, first: list[int], problem: str, evidence: list[str], waited: Operation, advice: str) -> Finding:
    """A dump does not say when it was written, so the timeout is all that is known about the wait's length."""
    if waited.location is not None:
        evidence.append(f"The waiting ranks issued it from {line_text(waited.location)}.")
    details = {
        "group": waited.group,
        "group_ranks": list(job.members(waited.group)),
        "operation": waited.name,
        "sequence": waited.sequence,
    }
    held = sum(bool(own) for rank, own in job.pending.items() if rank not in first)
    timeout = f", for up to the timeout of {duration_text(waited.timeout_ms * 1e6)}" if waited.timeout_ms else ""
    cost = f"That holds up {held} of the {len(job.dumps)} ranks with a dump ({held / len(job.dumps):.0%}){timeout}."
    finding = finding_of("hang", first, problem, cost if first else "", advice, evidence)
    return finding._replace(details=details, location=waited.location)
