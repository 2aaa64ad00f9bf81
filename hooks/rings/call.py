"""One call that may turn out to be a pass of attention, and the rows that it gets if it is."""

from __future__ import annotations

import bisect
import copy
import functools
import re
import sys
from collections.abc import Hashable, Iterable
from typing import Any, Callable

from rankprof.hooks.comms.work import PendingWork
from rankprof.hooks.rings import steps
from rankprof.hooks.rings.libraries import library_of
from rankprof.hooks.rings.libraries.library import Observed
from rankprof.hooks.rings.schedule import Communicate, Compute, Event, plan
from rankprof.hooks.rings.steps import CommEvent, Round
from rankprof.hooks.timing.marks import AssumedStart, Interval, Mark
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import ALL_GATHER, ALL_TO_ALL, COMPUTE, RING, STEP, STREAM_WAIT, StepPlan

_RING = re.compile(r"Ring|(?<![a-zA-Z])ring(?![a-z])")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_ALL_TO_ALL = re.compile(r"all_?(to|2)_?all|a2a", re.IGNORECASE)
# DeepSpeed's, as a Function of its own or as the one that torch makes for its operator.
_DIM_ZERO = re.compile(r"dim_?zero_?all_?to_?all", re.IGNORECASE)
_ONE_EXCHANGE = re.compile(r"send|recv|exchange|shift|rotat|comm|swap|permute|next|step", re.IGNORECASE)
_MAX_SITE_FRAMES = 32


@functools.lru_cache(maxsize=1024)
def suggests_attention(name: str, own_name: str) -> bool:
    """`own_name` is the last part of a method's name. A helper that moves one block is no pass, whatever its class."""
    is_helper = _ONE_EXCHANGE.search(own_name) and not _ATTENTION.search(own_name)
    return bool(_RING.search(name) or _ATTENTION.search(name)) and not is_helper


class AttentionFunction:
    """What we have learnt about one `autograd.Function`, or a library's loop."""

    def __init__(self, module: str, name: str) -> None:
        self.name, self.library = name, library_of(module)
        self.attends = suggests_attention(name, name)  # it also becomes true once a ring is seen in it
        self.all_to_all = bool(_ALL_TO_ALL.search(name)) and not self.attends
        # A fused kernel has attention in its name too.
        self.obvious = bool(_RING.search(name) or (self.attends and self.library.modules) or self.all_to_all)
        self.swaps_dim_zero = bool(_DIM_ZERO.search(name))
        self.obvious &= self.swaps_dim_zero or not module.startswith("torch.")
        self.kv_sites = 1  # how many places in its forward exchange keys and values
        self.forward_steps = 0
        self.swaps = 0  # how many all-to-alls one attention takes


class AttentionCall:
    def __init__(
        self, kind: AttentionFunction, direction: str, timeline: Timeline, argument: Callable[[str], Any]
    ) -> None:
        self.kind, self.direction, self.timeline, self.argument = kind, direction, timeline, argument
        self.recomputed = self.incomplete = False
        self.comm_events: list[CommEvent] = []
        self.hints: list[int] = []
        self.issues: list[PendingWork] = []
        self.is_pass = False
        self.entry: Mark | None = None
        self.exit: Mark | None = None  # if that is not the moment at which it finishes
        self.later: list[CommEvent] = []  # for a ring between all-to-alls: the events of the call that follow the ring
        self.position = len(timeline.intervals)
        self.parent: Interval | None = None

    def saw_issue(self, issue: PendingWork, end: Mark | None = None) -> None:
        exchanges = any(row.extra and row.extra["peer"] is not None for row in issue.rows)
        if issue.timeline is self.timeline and (exchanges or self.kind.attends or self.kind.all_to_all):
            site = _site(self.kind.attends)  # before the mark, or an idle device would count our time as computation
            self.comm_events.append(
                CommEvent(issue.rows[0].start, end or self.timeline.start_mark(), issue.rows, issue, site)
            )

    def saw_wait(self, row: Interval, issue: PendingWork | None) -> None:
        if self.comm_events and row.end is not None:
            # One compute stream's wait for another is no wait for a transfer.
            joins = row.name == STREAM_WAIT and self._has_several_streams()
            # If the other stream has had no transfer to wait for, it is computing.
            if not joins or any(comm_event.start.stream != row.start.stream for comm_event in self.comm_events):
                self.comm_events.append(CommEvent(row.start, row.end, [] if joins else [row], issue))

    def _has_several_streams(self) -> bool:
        """Whether it computes on more than one. A ring that issues its transfers on several does."""
        issued_on = {comm_event.start.stream for comm_event in self.comm_events if comm_event.site}
        return self.kind.library.several_streams or len(issued_on) > 1

    def add_event(self, start: Mark, end: Mark, issue: PendingWork | None) -> None:
        self.comm_events.append(CommEvent(start, end, [], issue))

    def hint_step_end(self) -> None:
        self.hints.append(len(self.comm_events))
        mark = self.timeline.start_mark()
        self.add_event(mark, mark, None)

    def finish(self) -> None:
        """Adds the rows of a pass to the timeline, if the call's transfers make one."""
        comm_events, kind = self.comm_events, self.kind
        exchanges, gathers = steps.exchanges(comm_events), steps.gathers(comm_events) if kind.attends else []
        swaps = steps.swaps(comm_events) if kind.attends else []
        if exchanges and swaps and swaps[0] < exchanges[0].positions[0]:
            self._finish_ring_between(swaps, exchanges[0].positions[0])
        elif len(swaps) > 1 and not exchanges:
            self.finish_all_to_all(swaps)
        elif gathers:
            kv = steps.rounds(comm_events, gathers, "kv")
            others = steps.rounds(comm_events, steps.scatters(comm_events), "dkv") + steps.rounds(
                comm_events, exchanges, "dkv"
            )
            if self.hints:
                self._add_rows(ALL_GATHER, kv + others, self.hints)
            else:
                self._add_rows(ALL_GATHER, kv + others, steps.gather_boundaries(comm_events, kv), ends_before=True)
        elif exchanges and self._is_ring(exchanges):
            self._finish_ring(exchanges)

    def _finish_ring_between(self, swaps: list[int], first: int) -> None:
        """One Function holds Ulysses' all-to-alls and the ring between them. Each is a pass, as if they were two."""
        comm_events = self.comm_events
        groups = [issue and issue.group for issue in (comm_events[at].issue for at in swaps)]
        end = next((at for at, group in zip(swaps, groups) if at > first and group is groups[0]), None)
        if end is None:
            return
        ring = copy.copy(self)
        ring.comm_events, ring.entry, ring.later = comm_events[first:end], comm_events[first - 1].end, comm_events[end:]
        ring.exit = ring.later[0].start
        ring.finish()
        self.comm_events = comm_events[:first] + comm_events[end:]
        self.finish_all_to_all(steps.swaps(self.comm_events))

    def _is_ring(self, exchanges: list[steps.Exchange]) -> bool:
        """It sends the same way again and again. A ring of two sends only once in forward, as a halo exchange does."""
        routes = {each.route for each in exchanges}
        repeated = len(steps.rounds(self.comm_events, exchanges, "")) > len(routes)
        return (self.kind.attends or repeated) and all(len(route) == 1 for route in routes)

    def _finish_ring(self, exchanges: list[steps.Exchange]) -> None:
        kind, forward = self.kind, self.direction == "fwd"
        kind.attends = True
        sites = list(dict.fromkeys(each.site for each in exchanges))
        kv_sites = sites if forward or kind.library.one_lane else sites[: kind.kv_sites]
        kv = steps.ring_rounds(self.comm_events, [each for each in exchanges if each.site in kv_sites], "kv")
        gradients = steps.ring_rounds(
            self.comm_events, [each for each in exchanges if each.site not in kv_sites], "dkv"
        )
        boundaries = steps.ring_boundaries(kv, gradients, 0 if forward else kind.forward_steps - 1)
        group = kv[0].issues[0].group
        # A loop that sends in its last turn too has no step after that.
        if group is not None and len(boundaries) == len(group.group.ranks) and len({each.route for each in kv}) == 1:
            boundaries.pop()
        if forward:
            kind.kv_sites, kind.forward_steps = len(sites), len(boundaries) + 1
        self._add_rows(RING, kv + gradients, boundaries)

    def finish_all_to_all(self, positions: Iterable[int]) -> None:
        issues = [
            (at, issue) for at in positions if (issue := self.comm_events[at].issue) and self.comm_events[at].site
        ]
        rounds = []
        for number, (position, issue) in enumerate(issues):
            if self.direction == "fwd":
                payload = "out" if number == len(issues) - 1 else "qkv"
            else:
                payload = "dqkv" if number else "dout"
            rounds.append(Round(payload, None, position))
            rounds[-1].issues.append(issue)
        if rounds:
            self._add_rows(ALL_TO_ALL, rounds, [])

    def _add_rows(self, method: str, rounds: list[Round], boundaries: list[int], ends_before: bool = False) -> None:
        """A step ends with the event at a boundary, or just before it."""
        timeline, comm_events = self.timeline, self.comm_events
        entry = self.entry or comm_events[0].start
        ring = Interval(RING, self.direction, self.parent, entry)
        self.is_pass, ring.end = True, self.exit or timeline.end_mark(entry, computed=True)
        starts = [entry, *(comm_events[at].start if ends_before else comm_events[at].end for at in boundaries)]
        rows = [Interval(STEP, "", ring, start) for start in starts]
        for row, end in zip(rows, [*starts[1:], ring.end]):
            row.end = end

        step_of = functools.partial(bisect.bisect_right if ends_before else bisect.bisect_left, boundaries)

        for position, comm_event in enumerate(comm_events):
            for row in comm_event.rows:
                row.parent = rows[step_of(position)]
        for each in rounds:
            for row in (row for issue in each.issues for row in issue.rows if row.extra):
                row.extra["payload"] = each.payload  # type: ignore[index]
        after = [step_of(at) if ends_before else step_of(at + 1) for at in range(len(comm_events))]
        computations = self._computations(ring, [rows[step] for step in after], rows[0])
        # What comes before the first transfer is the first block's computation in some loops, and in others set-up.
        if computations[0].start is entry and method == RING:
            computations[0].unless_shorter_than = [row for row in computations[1:] if row.parent is rows[0]]
        sent: list[list[Round]] = [[] for _ in rows]
        for each in rounds:
            sent[step_of(each.first)].append(each)
        if isinstance(entry, AssumedStart):
            entry.computations = [[row for row in computations[1:] if row.parent is step] for step in rows[:2]]
        ring.extra = {"schedule": self._schedule(rounds, sent), "recomputed": self.recomputed, "method": method}
        ring.discarded = self.incomplete
        timeline.intervals[self.position : self.position] = [ring, *rows]
        timeline.intervals += computations

    def _computations(self, ring: Interval, steps_after: list[Interval], first: Interval) -> list[Interval]:
        """Whatever a compute stream does between two calls that issue or wait is computation."""
        assert ring.end is not None
        rows: list[Interval] = []
        several_streams = self._has_several_streams()
        running = {ring.start.stream: Interval(COMPUTE, "", first, ring.start)}
        for comm_event, step in zip(self.comm_events, steps_after):
            stream = comm_event.start.stream
            if stream == ring.start.stream or several_streams:
                if stream in running and running[stream].start is not comm_event.start:
                    rows.append(running[stream])
                    rows[-1].end = comm_event.start
                running[stream] = Interval(COMPUTE, "", step, comm_event.end)
        for stream, row in running.items():
            ends = (
                mark for mark in (ring.end, *(comm_event.start for comm_event in self.later)) if mark.stream == stream
            )
            row.end = next(ends, None) or self.timeline.mark(stream)
        return [*rows, *running.values()]

    def _schedule(self, rounds: list[Round], sent: list[list[Round]]) -> tuple[StepPlan, ...]:
        group = rounds[0].issues[0].group
        routes = len({each.route for each in rounds if each.payload == "kv"})
        seen = Observed(
            self.kind.name, self.direction, len(sent), routes, group.position if group else 0, self.argument
        )
        blocks = self.kind.library.blocks(seen)
        plans = []
        for step, step_rounds in enumerate(sent):
            events: list[Event] = [Communicate(each.payload, []) for each in step_rounds if each.payload != "dkv"]
            events += [] if blocks is None else map(Compute, blocks[step])
            events += [Communicate(each.payload, []) for each in step_rounds if each.payload == "dkv"]
            plans.append(plan(events) if blocks is not None else plan(events)._replace(computation=None, parts=None))
        return tuple(plans)


def _site(within_pass: bool) -> Hashable:
    """The lines that led to this call. No frame's locals are read, since that would keep them alive."""
    frame: Any = sys._getframe(3)
    lines: list[int] = []
    for _ in range(_MAX_SITE_FRAMES):
        if frame is None or (within_pass and frame.f_code.co_name == "observed_call"):
            break
        if not _is_plumbing(frame.f_globals.get("__name__")):
            lines += id(frame.f_code), frame.f_lineno
        frame = frame.f_back
    return ("site", *lines)


@functools.lru_cache(maxsize=256)
def _is_plumbing(module: object) -> bool:
    return str(module).startswith(("rankprof.hooks", "torch.distributed.distributed_c10d"))
