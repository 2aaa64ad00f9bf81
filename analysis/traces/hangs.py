"""Finds the ranks that stopped first, from Flight Recorder's dumps: others wait for them, and they wait for nobody."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankprof.analysis.report import Finding
from rankprof.analysis.traces.dumps import Dump, Group, Operation
from rankprof.analysis.wording import line_text, ranks

_MOST_LISTED = 3
_ADVICE = "Read the log of each named rank, and look at its host and its device. The other ranks only waited."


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
        self._absent: dict[tuple[str, int | None], frozenset[int]] = {}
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

    def absent_from(self, operation: Operation) -> frozenset[int]:
        """The members with a dump that never issued this collective."""
        group, sequence = key = operation[:2]
        if key not in self._absent:
            present = (rank for rank in self.members(group) if rank in self.dumps)
            self._absent[key] = frozenset(rank for rank in present if self._issued(rank, group) < (sequence or 0))
        return self._absent[key]

    def _issued(self, rank: int, group: str) -> int:
        # In a group with sends and receives, the counter may be theirs.
        counted = -1 if group in self._with_transfers else self.dumps[rank].issued.get(group, -1)
        return self._latest.get((rank, group), counted)

    def _pending(self) -> dict[int, list[Operation]]:
        """A rank whose device has failed sees no operation finish. It is not stuck in one that a peer finished."""
        unfinished = {rank: [each for each in dump.operations if not each.is_done] for rank, dump in self.dumps.items()}
        for rank, dump in self.dumps.items():  # a backend may retire an operation that has timed out
            unfinished[rank] += (
                each for each in dump.operations[-1:] if each.is_done and each.sequence and self.absent_from(each)
            )
        stuck = collections.Counter(key for own in unfinished.values() for key in {each[:2] for each in own})
        sizes = {group: len(self.dumps.keys() & self.members(group)) for group in self._users}
        pending = {}
        for rank, own in unfinished.items():
            passed = [
                place
                for place, each in enumerate(own)
                if each.sequence is not None and not self.absent_from(each) and stuck[each[:2]] < sizes[each.group]
            ]
            last = max(passed, default=-1)
            pending[rank] = [
                each for place, each in enumerate(own) if place > last or (each.sequence and self.absent_from(each))
            ]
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
    waits = list(job.waits())
    awaited = set[int]().union(*{each.absent for each in waits})
    # A rank that is inside an operation is held up by something, even if its peers have all issued that one.
    first, how = sorted(rank for rank in awaited if not job.pending[rank]), "stopped first"
    if not first and 0 < len(job.missing) <= len(job.dumps):
        waits = list(job.waits_for_missing()) or waits
        first, how = sorted(set(job.missing) & set[int]().union(*{each.absent for each in waits})), "left no dump"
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
    evidence = [f"{ranks(own)} waited for {ranks(absent)} in {what}" for (what, absent), own in ordered[:_MOST_LISTED]]
    shown = {rank for _, own in ordered[:_MOST_LISTED] for rank in own}
    if rest := {rank for rank in job.pending if job.pending[rank]} - shown - set(first):
        evidence.append(f"{ranks(rest)} waited in other operations")
    operation = oldest[ordered[0][1][0]].operation
    return _finding(
        job,
        first,
        f"The job hung: {ranks(first)} {how}, and never joined {job.describe(operation)}.",
        evidence,
        operation,
    )


def _without_culprit(job: Job) -> Finding:
    stuck = collections.defaultdict(list)
    for rank, own in sorted(job.pending.items()):
        for each in own[:1]:
            stuck[each._replace(location=None, peer=None)].append(rank)
    ordered = sorted(stuck.items(), key=lambda pair: -len(pair[1]))
    evidence = [f"{ranks(own)} waited in {job.describe(each)}" for each, own in ordered[:_MOST_LISTED]]
    operation, most = ordered[0]
    odd = [rank for each, own in ordered[1:] if each.sequence and each[:2] == operation[:2] for rank in own]
    if odd and len(odd) < len(most):
        message = f"The job hung: {ranks(odd)} issued another collective in place of {job.describe(operation)}."
        return _finding(job, sorted(odd), message, evidence, operation)
    why = "too many dumps are missing" if job.missing else "every rank that is waited for is itself waiting"
    message = f"Operations had not finished when the dumps were written, but no rank can be named: {why}."
    return _finding(job, [], message, evidence, job.pending[most[0]][0])


def _finding(job: Job, first: list[int], message: str, evidence: list[str], operation: Operation) -> Finding:
    if operation.location is not None:
        evidence.append(f"the waiting ranks issued it from {line_text(operation.location)}")
    details = {
        "group": operation.group,
        "group_ranks": list(job.members(operation.group)),
        "operation": operation.name,
        "sequence": operation.sequence,
    }
    advice = _ADVICE if first else "Check the network, and that all ranks issue the same collectives in the same order."
    return Finding("hang", first, None, message, evidence, advice, details, operation.location)
