"""After a hang or a crash: the rank whose collective differed from its group's in operation, size, dtype or root."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.runs.rank_status import TERMINATED, VANISHED, RankStatus
from rankprof.analysis.tables.frames import frames_from, location_in
from rankprof.analysis.wording import line_text, ranks, sentence
from rankprof.schema import BACKWARD, MAX_FIRST_CALLS, REDUCTION, Call, FirstCall, Frame, Group


@dataclasses.dataclass(frozen=True)
class CollectiveMismatch(Candidate):
    call: Call
    peers: list[int]
    peers_call: Call
    group: str
    sequence: int
    peers_died: bool  # before they could write their call, so it is the one that they had made until then
    notes: Sequence[str] = ()  # further evidence

    kind = "collective_mismatch"

    def words(self) -> Words:
        evidence = [f"It is collective number {self.sequence} in group {self.group[:40]}.", *self.notes]
        if self.peers_died:
            evidence.append(
                sentence(f"{ranks(self.peers)} then died with no error message, as gloo does when the sizes differ")
            )
        advice = (
            "Call the same collectives in the same order on every rank. Look for a branch that only some ranks take."
        )
        if _roots_differ(self.call, self.peers_call):
            advice = "Give that collective the same src or dst on every rank."
        elif self.call.name == self.peers_call.name:
            advice = "Give that tensor the same shape and dtype on every rank, by padding it if need be."
        own = sentence(f"{ranks(self.ranks)} called {_text(self.call, self.peers_call)}")
        had = "had always " * self.peers_died
        theirs = sentence(f"{ranks(self.peers)} {had}called {_text(self.peers_call, self.call)}")
        problem = f"The ranks' collectives do not match. {own} {theirs}"
        return Words(problem, evidence, advice, location=_site(self.call), other_cost="")


def _site(call: Call) -> Frame | None:
    return next(iter(frames_from([call.site or ""])), None)


def _text(call: Call, other: Call) -> str:
    values = f"{str(call.dtype)[:20]} value{'s' * (call.elements != 1)}"
    size = "" if call.elements is None else f" of {call.elements:,} {values}"
    root = f" with rank {call.root} of the group as its root" * _roots_differ(call, other)
    return call.name[:40] + size + root + ("" if (site := _site(call)) is None else f" at {line_text(site)}")


def _roots_differ(first: Call, second: Call) -> bool:
    return first.name == second.name and None not in (first.root, second.root) and first.root != second.root


def _differ(first: Call, second: Call) -> bool:
    if REDUCTION in (first, second) and any(each.elements is not None and each.site for each in (first, second)):
        return True
    is_sized = first.elements is not None and second.elements is not None
    return first.name != second.name or (is_sized and first[1:3] != second[1:3]) or _roots_differ(first, second)


def _mismatch(group: Group, sequence: int, calls: dict[int, Call], peers_died: bool = False) -> CollectiveMismatch:
    """The group's call is the one that most ranks made, or else the one that the job had been making for longer."""

    def standing(call: Call) -> tuple[int, int]:
        return sum(not _differ(call, other) for other in calls.values()), -call.first

    usual = max(set(calls.values()), key=standing)
    odd = [rank for rank, call in calls.items() if _differ(call, usual)]
    peers = [rank for rank in calls if rank not in odd]
    return CollectiveMismatch(odd, None, calls[odd[0]], peers, usual, group.name, sequence, peers_died)


def _with_lines(found: CollectiveMismatch, every: list[RankStatus]) -> CollectiveMismatch:
    """DDP's reduction is named as such, and given the line of the backward in which its ranks stopped."""

    def with_line(call: Call, among: list[int]) -> Call:
        stopped = (one for one in every if one.rank in among and _is_in_backward(one))
        frame = next(filter(None, (location_in(one.stack) for one in stopped)), None)
        site = frame and f"{frame.file}:{frame.line} in {frame.function}"
        return Call(f"{call.name} for DDP's gradients", site=site) if call == REDUCTION else call

    calls = with_line(found.call, found.ranks), with_line(found.peers_call, found.peers)
    return dataclasses.replace(found, call=calls[0], peers_call=calls[1])


def _in_heartbeats(every: list[RankStatus]) -> Iterator[CollectiveMismatch]:
    calls: dict[Hashable, dict[int, dict[int, Call]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    groups, fatal = {}, set()
    for one in every:
        for issued in () if one.position is None else one.position.operations:
            key = issued.group.name, issued.group.ranks[:2]
            groups[key] = issued.group
            for sequence, call in enumerate(issued.calls, issued.total - len(issued.calls)):
                if call is not None:
                    calls[key][sequence][one.rank] = call
        for group, call in list(one.record.first_calls)[-1:] * (one.kind == VANISHED):
            calls[group.name, group.ranks[:2]][call.first].setdefault(one.rank, call)
            fatal.add(((group.name, group.ranks[:2]), call.first))
    for group_key, group in groups.items():
        shared = [(sequence, own) for sequence, own in sorted(calls[group_key].items()) if len(own) > 1]
        for place, (sequence, own) in enumerate(shared):
            if any(_differ(call, other) for call in set(own.values()) for other in set(own.values())):
                # If even the oldest call differs, the ranks' counts may be out of step for another reason.
                # That is not so for a new call after which a rank aborted.
                if place or not sequence or (group_key, sequence) in fatal:
                    yield _with_lines(_mismatch(group, sequence, own), every)
                break


def _in_first_calls(every: list[RankStatus]) -> Iterator[CollectiveMismatch]:
    """Each rank wrote each new call before it made it. So a call that only some ranks wrote was made only by them."""
    known = {one.rank: one for one in every}
    lasts = {each.group: each.call for one in every for each in list(one.record.first_calls)[-1:]}
    for group in lasts if any(one.kind == VANISHED for one in every) else ():
        made = {
            rank: [each.call for each in known[rank].record.first_calls if each.group == group]
            for rank in group.ranks
            if rank in known
        }
        newest = max((call for own in made.values() for call in own), key=lambda call: call.first, default=None)
        if newest is None or any(
            len({call._replace(first=0) for call in own}) >= MAX_FIRST_CALLS for own in made.values()
        ):
            continue
        calls, died = {}, False
        for rank, own in made.items():
            alike = [call for call in own if call.first == newest.first or not _differ(call, newest)]
            usual = [call for call in own if call.name == newest.name]
            calls.update({rank: (alike or usual)[-1]} if alike or usual else {})
            died |= not alike and bool(usual)
        if len(set(calls.values())) == 1 and (others := _elsewhere(group, calls, every)):
            if all(known[rank].kind == VANISHED for rank in calls) and _was_the_last(group, newest, every):
                odd, theirs = list(calls), min(others.values(), key=lambda call: call != REDUCTION)
                peers = [rank for rank, call in others.items() if call == theirs]
                found = CollectiveMismatch(odd, None, newest, peers, theirs, group.name, newest.first, False)
                yield _with_lines(found, every)
        elif any(_differ(call, newest) for call in calls.values()) and (
            not died or _was_the_last(group, newest, every)
        ):
            yield _mismatch(group, newest.first, calls, died)


def _elsewhere(group: Group, calls: dict[int, Call], every: list[RankStatus]) -> dict[int, Call]:
    """The group's other ranks, if a launcher stopped them before they could write what they had been waiting in."""
    peers = [one for one in every if one.rank in group.ranks and one.rank not in calls and one.kind == TERMINATED]
    failed = {one.rank: Call("another operation") for one in peers if any("excepthook" in each for each in one.stack)}
    has_ddp = any((one.record.fact("layout", dict) or {}).get("replicated") for one in peers)
    return {**failed, **{one.rank: REDUCTION for one in peers if has_ddp and _is_in_backward(one)}}


def _is_in_backward(one: RankStatus) -> bool:
    if one.kind == TERMINATED:  # its position may be much older than its stack
        return any(each.endswith("backward") and "/torch/autograd/" in each for each in one.stack)
    return one.position is not None and one.position.part == BACKWARD


def _was_the_last(group: Group, call: Call, every: list[RankStatus]) -> bool:
    """Whether the ranks that made the call had been training, and got no further. If not, the peer had another end."""
    for one in (one for one in every if FirstCall(group, call) in one.record.first_calls):
        is_later = np.concatenate(
            [[], *(each["line"] > one.record.first_call_line for each in one.record.phases.values())]
        )
        if is_later.all() or is_later.sum() > 1:
            return False
    positions = (one.position for one in every if one.position is not None)
    totals = [each.total for own in positions for each in own.operations if each.group == group and each.peer is None]
    return max(totals, default=0) <= call.first + 2


def mismatch_among(every: list[RankStatus]) -> CollectiveMismatch | None:
    return next(_in_heartbeats(every), None) or next(_in_first_calls(every), None)
