"""Adds up the ranks' stack samples into a flame graph of idle time, and a list of the lines that it ends in."""

from __future__ import annotations

import collections

from rankprof.analysis.figures.host_time import Hosts
from rankprof.analysis.report import Call, Idle, IdleLine, Site
from rankprof.analysis.tables.frames import own_frames, site_of
from rankprof.schema import PROFILER, TRANSFER, Frame

_LEAST_SHARE = 0.005  # of all the idle time. A smaller box could not be seen
_MOST_FRAMES, _MOST_LINES = 24, 30

_Path = tuple[tuple[Frame, bool], ...]  # outermost first, each with whether it is the user's own


def idle_of(hosts: Hosts) -> Idle | None:
    """A host that is blocked in a transfer counts as waiting, so that time is left out."""
    by_stack = collections.defaultdict[tuple[Frame, ...], float](float)
    by_line: dict[tuple[Site, str], dict[str, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for rank, host in hosts.by_rank.items():
        for each in (*host, *hosts.pauses_of(rank)):
            if each.exposed_ns and each.cause not in (TRANSFER, PROFILER):
                by_stack[each.stack] += each.exposed_ns / len(hosts.by_rank)
                by_line[each.site, each.part][each.cause] += each.exposed_ns / len(hosts.by_rank)
    if not by_stack:
        return None
    least_ns = _LEAST_SHARE * sum(by_stack.values())
    lines = [IdleLine(*key, max(own, key=own.__getitem__), sum(own.values())) for key, own in by_line.items()]
    return Idle(
        _call(None, True, [(_folded(stack), ns) for stack, ns in by_stack.items()], least_ns),
        sorted((each for each in lines if each.ns >= least_ns), key=lambda each: -each.ns)[:_MOST_LINES],
    )


def _folded(stack: tuple[Frame, ...]) -> _Path:
    """The user's frames, and then the one function of a library that the last of them called."""
    inside = site_of(stack).inside
    own = [(frame, True) for frame in own_frames(stack)[-_MOST_FRAMES:]]
    return (*own, *([] if inside is None else [(inside, False)]))


def _call(frame: Frame | None, is_own: bool, paths: list[tuple[_Path, float]], least_ns: float) -> Call:
    below = collections.defaultdict(list)
    for path, ns in paths:
        if path:
            below[path[0]].append((path[1:], ns))
    callees = [_call(*key, own, least_ns) for key, own in below.items() if sum(ns for _, ns in own) >= least_ns]
    return Call(frame, is_own, sum(ns for _, ns in paths), sorted(callees, key=lambda each: -each.ns))
