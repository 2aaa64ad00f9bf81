"""One rank's iteration as its compute stream saw it: stretches of work, transfers issued, and waits for them."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Hashable
from typing import NamedTuple, Union

from rankprof.analysis.replay.host_pace import Bound, Mark, bounds_of, may_fill_its_queue
from rankprof.analysis.tables.intervals import is_timed
from rankprof.analysis.tables.own_delay import OwnDelay
from rankprof.analysis.tables.transfers import path_of, waits_and_hidden
from rankprof.schema import (
    ALL_PARTS,
    ALL_TO_ALL,
    BACKWARD,
    FORWARD,
    GC,
    OTHER,
    PART,
    PAUSED,
    STEP,
    STREAM_WAIT,
    TRANSFER,
    Detail,
    Iteration,
    Row,
)

RING_KINDS = {"fwd": "ring forward", "bwd": "ring backward"}
# A wait as long as this really held the stream, so the transfer ended with it.
_HELD_NS = 100_000


class Activity(NamedTuple):
    """A stretch of one part, or a ring step."""

    kind: str
    step: int = -1


class Work(NamedTuple):
    activity: int
    ns: int


class Post:
    """This rank's end of a transfer."""

    __slots__ = ("batch", "before", "end_ns", "front_ns", "in_ring", "latest_ns", "operation", "row", "start_ns")

    def __init__(self, row: Row, start_ns: int, in_ring: bool) -> None:
        self.row, self.in_ring = row, in_ring
        self.start_ns = self.front_ns = start_ns  # the second is when the transfer before it was out of its way
        self.end_ns = None if row.device_ns is None else start_ns + row.device_ns
        self.latest_ns = self.end_ns  # it was over by then
        self.batch = [self]
        self.before: list[Post] = []
        self.operation = -1


class Wait(NamedTuple):
    start_ns: int
    end_ns: int
    posts: list[Post]  # none if it is not known what it was for
    name: str


class Queued(NamedTuple):
    """A moment that the host's own pace ties to an earlier one."""

    at_ns: int
    bound: Bound | None  # None for that earlier one


Event = Union[Work, Post, Wait, Queued]


class Stretch(NamedTuple):
    start_ns: int
    end_ns: int
    activity: Activity


class Track:
    def __init__(self, rank: int, iteration: Iteration, detail: Detail, without_detail: float = 0) -> None:
        """`without_detail` is the share of the run's iterations that have none."""
        self.rank, self.iteration = rank, iteration
        self.activities: list[Activity] = []
        self.events: list[Event] = []
        self.waited_ns: dict[str, int] = collections.defaultdict(int)  # by part
        rows = detail.rows
        waits, hidden_ns = waits_and_hidden(detail)
        self._posts = _posts(rows, hidden_ns)
        self.posts = list(self._posts.values())
        # No mark is reached by the device before the host has made it.
        marks = (row.host_start_ns - row.device_start_ns for row in rows if row.kind == PART and row.device_start_ns)
        self.lag_ns = max(0, iteration.host_ns - (iteration.device_ns or 0), *marks)
        waits = list(filter(is_timed, waits))
        self.delay = OwnDelay(iteration, detail, waits, without_detail)
        parts = [row for row in rows if row.kind == PART and row.device_start_ns is not None]
        moments = sorted(Mark(row.device_start_ns or 0, row.host_start_ns, row.kind != PART) for row in parts + waits)
        self._queued = _queued(moments, iteration)
        self.host_ns = {} if may_fill_its_queue(moments) else _host_ns(parts, iteration, self.delay)  # by part
        stretches = _stretches(rows, PART)
        passes = [each for each in stretches if each.activity.kind in (FORWARD, BACKWARD)]
        self.first_to_last_pass_ns = passes[-1].end_ns - passes[0].start_ns if passes else 0
        self._lay_out(stretches, _stretches(rows, STEP), self._waits(waits))

    def _waits(self, timed: list[Row]) -> list[Wait]:
        waits: list[Wait] = []
        unwaited = collections.deque(sorted(self.posts, key=lambda post: post.start_ns))
        for row in sorted(timed, key=lambda row: row.device_start_ns or 0):
            start_ns = max(row.device_start_ns or 0, waits[-1].end_ns if waits else 0)
            end_ns = max(start_ns, (row.device_start_ns or 0) + (row.device_ns or 0))
            own = self._posts[row.transfer].batch if row.transfer in self._posts else []
            for post in own:
                if post.end_ns is None and post.latest_ns is None and end_ns - start_ns > _HELD_NS:
                    post.end_ns = end_ns
            posts = [*own, *_over_by(unwaited, start_ns, end_ns, row.host_start_ns)] if row.name == STREAM_WAIT else own
            for post in posts:
                post.latest_ns = end_ns if post.latest_ns is None else post.latest_ns
            # What follows the last transfer's end is the rank's own doing, such as waking up or copying out.
            ends = [post.end_ns for post in posts if post.end_ns is not None]
            if ends and len(ends) == len(posts):
                end_ns = min(end_ns, max(start_ns, *ends))
            waits.append(Wait(start_ns, end_ns, posts, row.name))
        _queue(self.posts)
        return waits

    def _lay_out(self, parts: list[Stretch], steps: list[Stretch], waits: list[Wait]) -> None:
        paused_ns = sum(each.end_ns - each.start_ns for each in parts if each.activity.kind == PAUSED)
        length_ns = (self.iteration.device_ns or 0) + paused_ns
        moments = _in_order(self._queued, self.posts, waits)
        edges = {edge for each in (*parts, *steps) for edge in each[:2]} | {wait.end_ns for wait in waits}
        cuts = sorted({0, length_ns, *(edge for edge in (*edges, *(at for at, _ in moments)) if 0 < edge < length_ns)})
        part_starts, step_starts = [each.start_ns for each in parts], [each.start_ns for each in steps]
        numbers: dict[Stretch | None, int] = {}
        waiting_until = passed = 0
        for start_ns, end_ns in zip(cuts, cuts[1:]):
            while passed < len(moments) and moments[passed][0] <= start_ns:
                event = moments[passed][1]
                self.events.append(event)
                waiting_until = event.end_ns if isinstance(event, Wait) else waiting_until
                passed += 1
            part = _holding(parts, part_starts, start_ns)
            kind = OTHER if part is None else part.activity.kind
            if start_ns < waiting_until:
                self.waited_ns[kind if kind in ALL_PARTS else OTHER] += end_ns - start_ns
            elif kind != PAUSED:
                stretch = part if kind == GC else _holding(steps, step_starts, start_ns) or part
                if stretch not in numbers:
                    numbers[stretch] = len(self.activities)
                    self.activities.append(Activity(OTHER) if stretch is None else stretch.activity)
                self.events.append(Work(numbers[stretch], end_ns - start_ns - self.delay.within_ns(start_ns, end_ns)))
        self.events += [event for _, event in moments[passed:]]
        self._keep_room(steps, numbers)

    def _keep_room(self, steps: list[Stretch], numbers: dict[Stretch | None, int]) -> None:
        """Marks where a ring step would compute more, with work of no length: just before it waits."""
        starts, pending = [each.start_ns for each in steps], set(steps)
        events: list[Event] = []
        for event in self.events:
            if isinstance(event, Wait) and event.name != "queued":
                step = _holding(steps, starts, event.start_ns)
                if step is not None and step in pending:
                    pending.remove(step)
                    if step not in numbers:
                        numbers[step] = len(self.activities)
                        self.activities.append(step.activity)
                    events.append(Work(numbers[step], 0))
            events.append(event)
        self.events = events


def _posts(rows: list[Row], hidden_ns: dict[int, int]) -> dict[int, Post]:
    posts: dict[int, Post] = {}
    for position, row in enumerate(rows):
        if row.kind == TRANSFER and row.group is not None and row.device_start_ns is not None:
            in_ring = row.parent is not None and rows[row.parent].kind in (STEP, "ring")
            post = posts[position] = Post(row, row.device_start_ns, in_ring)
            if position in hidden_ns and post.end_ns is not None:
                post.start_ns = post.front_ns = post.end_ns - hidden_ns[position]
            if row.transfer != position and row.transfer in posts:
                post.batch = posts[row.transfer].batch
                post.batch.append(post)
    return posts


def _host_ns(parts: list[Row], iteration: Iteration, delay: OwnDelay) -> dict[str, int]:
    times_ns = collections.Counter[str]()
    for row in (row for row in parts if row.name not in (PAUSED, OTHER)):
        ns = row.host_ns or 0
        times_ns[row.name] += max(0, ns - delay.on_host_ns(row.host_start_ns, row.host_start_ns + ns))
    return {**times_ns, OTHER: max(0, iteration.host_ns - round(delay.host_ns) - sum(times_ns.values()))}


def _queued(marks: list[Mark], iteration: Iteration) -> list[Queued]:
    bounds = list(bounds_of(marks, iteration))
    starts = [Queued(at_ns, None) for at_ns in {bound.empty_at_ns for bound in bounds}]
    return [*starts, *(Queued(bound.at_ns, bound) for bound in bounds)]


def _over_by(unwaited: collections.deque[Post], start_ns: int, end_ns: int, host_ns: int) -> list[Post]:
    """Takes the transfers that a wait for a whole stream can have been for.

    One that the host had issued by then may begin only during the wait, since its stream has other work first.
    """

    def is_awaited(post: Post) -> bool:
        is_due = post.start_ns <= start_ns or (post.end_ns is not None and post.row.host_start_ns <= host_ns)
        return is_due and (post.end_ns or 0) <= end_ns + _HELD_NS

    begun = []
    while unwaited and unwaited[0].start_ns <= max(start_ns, end_ns - _HELD_NS):
        begun.append(unwaited.popleft())
    unwaited.extendleft(post for post in reversed(begun) if not is_awaited(post))
    return list(filter(is_awaited, begun))


def _queue(posts: list[Post]) -> None:
    """Puts each transfer behind the one before it on the same path."""
    last: dict[Hashable, Post] = {}
    for post in posts:
        if post is not post.batch[0]:
            post.before, post.front_ns = post.batch[0].before, post.batch[0].front_ns
            continue
        path = path_of(post.row, alone=len(post.batch) == 1)
        earlier, last[path] = last.get(path), post
        # gloo runs collectives side by side, so an earlier one may end later.
        if earlier is not None and (earlier.end_ns is None or post.end_ns is None or earlier.end_ns <= post.end_ns):
            post.before, post.front_ns = earlier.batch, max(post.start_ns, earlier.end_ns or 0)


def _stretches(rows: list[Row], kind: str) -> list[Stretch]:
    found, steps_in = [], collections.Counter[int]()
    for row in rows:
        if row.kind != kind:
            continue
        activity = Activity(row.name)
        if kind == STEP:
            if row.parent is None or rows[row.parent].method == ALL_TO_ALL:
                continue
            activity = Activity(RING_KINDS["bwd" if rows[row.parent].name == "bwd" else "fwd"], steps_in[row.parent])
            steps_in[row.parent] += 1
        if row.device_start_ns is not None and row.device_ns:
            found.append(Stretch(row.device_start_ns, row.device_start_ns + row.device_ns, activity))
    return sorted(found)


def _holding(stretches: list[Stretch], starts: list[int], at_ns: int) -> Stretch | None:
    index = bisect.bisect_right(starts, at_ns) - 1
    return stretches[index] if index >= 0 and at_ns < stretches[index].end_ns else None


def _in_order(queued: list[Queued], posts: list[Post], waits: list[Wait]) -> list[tuple[int, Event]]:
    """A transfer comes before any wait for it, and before a wait during which another stream issued it.

    One that starts just as a wait ends was held up as well, though its own stream may pass its event a little sooner.
    """
    starts = [wait.start_ns for wait in waits]
    at: dict[Post, int] = {}
    for post in posts:
        index = bisect.bisect_right(starts, post.start_ns) - 1
        at[post] = post.start_ns
        if index >= 0 and post.start_ns < (wait := waits[index]).end_ns:
            was_held = wait.end_ns - post.start_ns < min(_HELD_NS, post.start_ns - wait.start_ns)
            at[post] = wait.end_ns if was_held else wait.start_ns
    for wait in waits:
        for post in wait.posts:
            at[post] = min(at[post], wait.start_ns)
    moments: list[tuple[int, Event]] = [(each.at_ns, each) for each in queued]
    moments += [(at[post], post) for post in posts]
    moments += [(wait.start_ns, wait) for wait in waits]
    return sorted(moments, key=lambda moment: moment[0])
