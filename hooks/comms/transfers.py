"""Times transfers and collectives, and the job's waits for them, in iterations that have detail."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Hashable, Sequence
from datetime import timedelta
from time import perf_counter_ns
from typing import Any, Callable, NamedTuple, Optional, cast

from rankprof.hooks.comms.gloo import Helpers
from rankprof.hooks.comms.groups import Groups, backend_of
from rankprof.hooks.comms.thread_state import CommThread
from rankprof.hooks.comms.transfer_ends import TransferEnds
from rankprof.hooks.comms.work import Operation, PendingWork
from rankprof.hooks.core.guard import F, guarded, skip_dynamo
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.timing.marks import Interval, Mark
from rankprof.hooks.timing.timeline import Timeline
from rankprof.schema import STREAM_WAIT, TRANSFER, WAIT, WARMUP, Splits

_ASIDE = "with CUDA_DEVICE_MAX_CONNECTIONS=1, waiting for collectives on other streams, such as FSDP's, looks like work"


def _runs_on_device(backend: Any) -> bool:
    """In a job on an accelerator, any backend but these is taken to queue its transfers on a stream."""
    return backend is not None and type(backend).__name__ not in ("ProcessGroupGloo", "ProcessGroupMPI")


def _own_time(method: F) -> F:
    """Adds up what these hooks cost the host, so that a report can tell that from the job's own work."""

    @functools.wraps(method)
    def timed(transfers: Transfers, *args: Any, **kwargs: Any) -> Any:
        start_ns, result = perf_counter_ns(), method(transfers, *args, **kwargs)
        if (timeline := transfers.tracker.detail) is not None:
            timeline.own_ns += perf_counter_ns() - start_ns
        return result

    return cast(F, timed)


class Waiting(NamedTuple):
    timeline: Timeline | None
    row: Interval | None
    issue: PendingWork | None


class Transfers:
    def __init__(self, tracker: IterationTracker, thread: CommThread) -> None:
        self.tracker, self.thread = tracker, thread
        self.groups, self.helpers, self._ends = Groups(tracker.recorder), Helpers(), TransferEnds(tracker.recorder)
        self._lane_numbers: dict[Hashable, int] = {}
        self.unwaited: dict[int, PendingWork] = {}  # by the id of the Work, or of the object that stands for it
        self.unsampled_issue_ns = 0  # when a send or receive was last issued outside detail, until the next wait
        self._in_flight: tuple[weakref.ref[Timeline], Interval] | None = None  # the latest transfer, until its wait
        self.dispatcher_is_hooked = False
        self.issuing_threads: set[int] = set()  # that have issued a collective while the dispatcher was hooked
        self.running_module: Callable[[], str | None] = lambda: None
        self.outside_a_pass: Callable[[PendingWork, bool], None] = lambda issue, point_to_point: None

    def _open(self, timeline: Timeline, kind: str, name: str, start: Mark | None = None) -> Interval | None:
        thread = self.thread
        if thread.marked_pass is not None and thread.marked_pass.timeline is timeline:
            return cast(Optional[Interval], thread.marked_pass.open(kind, name, start))
        row = timeline.open(kind, name, self.tracker.threads.mine().parent_in(timeline), start)
        if row is None and thread.found_call is not None:
            thread.found_call.incomplete = True
        return row

    # Issuing

    @guarded
    def start_batch(self) -> None:
        timeline = self.tracker.detail_here()
        self.thread.batch = None if timeline is None else PendingWork(timeline, batched=True)

    @guarded
    def end_batch(self) -> PendingWork | None:
        thread = self.thread
        issue, thread.batch = thread.batch, None
        return issue if issue is not None and issue.rows else None

    @_own_time
    def before(
        self, group: Any, operations: list[Operation], batched: bool = False, synchronous: bool = False
    ) -> PendingWork | None:
        """Notes operations that are about to be issued. Returns None while they are part of a batch that goes on."""
        timeline, thread = self.tracker.detail_here(), self.thread
        if timeline is None or not operations:
            return None
        batch = thread.batch if thread.batch is not None and thread.batch.timeline is timeline else None
        issue = batch or PendingWork(timeline, batched)
        start = issue.rows[0].start if issue.rows else self._begin(issue, group, operations[0], synchronous)
        assert issue.group is not None
        for name, tensors, size_bytes, sequence, peer, rows in operations:
            row = self._open(timeline, TRANSFER, name, start)
            if row is None:
                return None
            issue.rows.append(row)
            issue.tensors += tensors
            issue.point_to_point &= name in ("send", "recv")
            row.transfer = issue.rows[0]
            row.extra = {
                "group": issue.group.group,
                "sequence": sequence,
                "peer": issue.group.global_rank(peer),
                "size_bytes": size_bytes,
                "payload": None if thread.marked_pass is None else thread.marked_pass.saw_transfer(issue.rows[0]),
                "lane": self._lane_numbers.get(issue.lane),
                "splits": rows and Splits(*rows, self.running_module()),
                "site": issue.group.calls.site_of(sequence) if peer is None else None,
            }
        if thread.marked_pass is None and not thread.calls and len(issue.rows) == len(operations):
            self.outside_a_pass(issue, operations[0].peer is not None)
        return None if issue is batch else issue

    def _begin(self, issue: PendingWork, group: Any, first: Operation, synchronous: bool) -> Mark:
        timeline, device = issue.timeline, issue.timeline.device
        issue.group, issue.synchronous = self.groups.get(group), synchronous and not issue.batched
        issue.backend = backend_of(group, first.tensors[0].device) if first.tensors else None
        issue.lone_peer = first.peer if first.name in ("send", "recv") and not issue.batched else None
        if isinstance(device, Accelerator):
            self._ends.release_finished()
            if _runs_on_device(issue.backend):
                issue.lane = device.lane(group, issue.backend, issue.lone_peer)
                self._lane_numbers.setdefault(issue.lane, len(self._lane_numbers))
            if device.allows_early_waits and not issue.synchronous and first.name not in ("send", "recv"):
                issue.allocations = device.allocations()
            if device.one_queue:
                self._join_queue(issue)
        if not timeline.has_room():
            return Mark(perf_counter_ns())
        return timeline.start_mark(checked=True)

    def _join_queue(self, issue: PendingWork) -> None:
        """With one work queue, a transfer behind another in its lane holds up everything that is queued after it.

        The job is then waiting, though it called no wait, and an event here costs it no overlap. We put that same wait
        on the compute stream, where it can be timed and is not taken for computation.
        """
        timeline = issue.timeline
        if issue.synchronous:
            timeline.note_wait()
        for earlier in list(self.unwaited.values()):
            same_lane = issue.lane is not None and earlier.lane == issue.lane
            if same_lane and earlier.timeline is timeline and not earlier.settled:
                timeline.note_wait()
                work = earlier.inner_work or earlier.handles[0]()
                may_wait = work is not None and self._ends.can_wait_early(earlier)
                row = self._open(timeline, WAIT, "queued") if may_wait else None
                if row is not None:
                    self._ends.wait_early(earlier, work)
                    earlier.settled = True
                    self._end_wait(timeline, row, earlier, by_the_job=False)

    @guarded
    @_own_time
    def after(self, issue: PendingWork, work: Any, stands_for: Sequence[Any] = ()) -> None:
        """Follows operations to their end. `stands_for` has what the job will wait on, if that is not the Work."""
        timeline, thread = issue.timeline, self.thread
        backend, issue.backend = issue.backend, None
        call = thread.found_call
        timeline.transfer_streams.add(issue.rows[0].start.stream)
        if work is None and not stands_for:
            self._ran_in_stream(issue)
            return
        if issue.synchronous:
            issue.tensors.clear()
        elif isinstance(timeline.device, Accelerator) and _runs_on_device(backend):
            if timeline.device.one_queue and (
                thread.marked_pass is not None or call is not None or issue.point_to_point
            ):
                timeline.note_issue(issue.rows[0].start)
            first, self._in_flight = self.tracker.open[-1], (weakref.ref(timeline), issue.rows[0])
            self._ends.follow(issue, work, backend, timeline.device, first.number == 0 and bool(first.flags & WARMUP))
        else:
            issue.stand_in = self._follow_on_host(issue, work, backend)
        for handle in stands_for or [work if issue.stand_in is None else issue.stand_in]:
            self._expect_wait(issue, handle)
        if call is not None:
            call.saw_issue(issue)
        if (ring := thread.marked_pass or call) is not None:
            ring.issues.append(issue)

    def _expect_wait(self, issue: PendingWork, handle: Any) -> None:
        key = id(handle)

        def forget(_: object) -> None:
            if (unwaited := self.unwaited.pop(key, None)) is not None:
                self._ends.dropped(unwaited)

        issue.handles.append(weakref.ref(handle, forget))
        self.unwaited[key] = issue

    def _ran_in_stream(self, issue: PendingWork) -> None:
        """Recent NCCL groups run a synchronous collective on the current stream, which waits for all of it."""
        timeline, thread = issue.timeline, self.thread
        issue.tensors.clear()
        is_aside = issue.rows[0].start.stream != timeline.start.stream
        if timeline.device.one_queue and is_aside and thread.found_call is None and thread.marked_pass is None:
            # An event after it would hold up the computation that hides it.
            self.tracker.recorder.set_fact("untimed_waits", True)
            self.tracker.recorder.note_unmeasured(_ASIDE)
            return
        if thread.found_call is not None:
            thread.found_call.saw_issue(issue, issue.rows[0].start)
        issue.synchronous = True
        if thread.marked_pass is not None:
            thread.marked_pass.saw_wait(issue.rows[0])
        row = self._open(timeline, WAIT, "", issue.rows[0].start)
        if row is not None:
            self._end_wait(timeline, row, issue)

    def _follow_on_host(self, issue: PendingWork, work: Any, backend: Any) -> Any:
        issue.tensors.clear()
        issue.end_from_wait = True
        if type(backend).__name__ != "ProcessGroupGloo" or issue.timeline.device.asynchronous or work is None:
            return None
        if issue.point_to_point:
            timeout = getattr(backend.options, "_timeout", timedelta(minutes=30))
            return self.helpers.take(work, timeout, issue.end_on_host, self.around_wait)
        with contextlib.suppress(RuntimeError):  # some of gloo's Works have no future
            work.get_future().add_done_callback(lambda _: issue.end_on_host())
        return None

    # Waiting

    @skip_dynamo
    def around_wait(self, handle: Any, wait: Callable[[], Any]) -> Any:
        waiting = self.before_wait(handle)
        result = wait()
        if waiting is not None:
            self.after_wait(waiting)
        return result

    @guarded
    @_own_time
    def before_wait(self, handle: Any, name: str = "") -> Waiting | None:
        issue = self.unwaited.pop(id(handle), None)
        timeline, thread = self.tracker.detail_here(), self.thread
        if timeline is None:
            return Waiting(None, None, issue)
        if issue is not None and issue.settled and timeline.just_issued:
            # We have timed this wait already, and an event here would come between a transfer and what hides it.
            start = timeline.start_mark()
            if thread.found_call is not None:
                thread.found_call.add_event(start, start, issue)
            if thread.marked_pass is not None:
                thread.marked_pass.saw_wait(issue.rows[0])
            return Waiting(None, None, issue)
        if thread.marked_pass is not None:
            thread.marked_pass.saw_wait(None if issue is None else issue.rows[0])
        timeline.note_wait()
        return Waiting(timeline, self._open(timeline, WAIT, name), issue)

    @guarded
    def before_stream_wait(self, stream: Any) -> Waiting | None:
        """FSDP issues its collectives on streams of its own, and then has the compute stream wait for those."""
        timeline = self.tracker.detail_here()
        if timeline is None or not isinstance(timeline.device, Accelerator):
            return None
        timeline.device.note_stream(stream.stream_id)
        current, number = timeline.device.current_stream()
        if current.stream_id != stream.stream_id or number != timeline.start.stream:
            return None
        matters = timeline.transfer_streams - {number} or self.thread.calls
        return self.before_wait(None, STREAM_WAIT) if matters else None

    @guarded
    def before_synchronize(self, *args: Any) -> tuple[Waiting, list[PendingWork]] | None:
        """A job may synchronise the device in place of waiting. That is a wait for all its transfers in flight."""
        ring = self.thread.marked_pass or self.thread.found_call
        issues = [] if ring is None else [each for each in ring.issues if not each.waited]
        has_other = ring is None and self._in_flight is not None and self._in_flight[0]() is self.tracker.detail_here()
        waiting = self.before_wait(None) if issues or has_other else None
        return None if waiting is None else (waiting, issues)

    @guarded
    def after_synchronize(self, begun: tuple[Waiting, list[PendingWork]], error: object, result: object) -> None:
        (timeline, row, _), issues = begun
        in_flight, self._in_flight = self._in_flight, None
        if timeline is not None and row is not None:
            self._end_wait(timeline, row, issues[-1] if issues else None)
            if not issues and in_flight is not None:
                row.transfer = in_flight[1]
            for issue in issues:
                issue.waited = True
                if self.thread.marked_pass is not None:
                    self.thread.marked_pass.saw_wait(issue.rows[0])
                elif issue is not issues[-1] and self.thread.found_call is not None:
                    self.thread.found_call.add_event(row.end, row.end, issue)

    @guarded
    @_own_time
    def after_wait(self, waiting: Waiting) -> None:
        timeline, row, issue = waiting
        if timeline is not None and row is not None:
            self._end_wait(timeline, row, issue)
        if issue is not None:
            issue.inner_work, issue.waited = None, True
            self._ends.waited(issue)

    def _end_wait(self, timeline: Timeline, row: Interval, issue: PendingWork | None, by_the_job: bool = True) -> None:
        timeline.note_wait()
        timeline.close(row)
        if self._in_flight is not None and (issue is None or self._in_flight[1] is issue.rows[0]):
            self._in_flight = None  # a wait for nothing that we know, as DDP's is, may well have been for it
        if issue is not None and issue.timeline is timeline and row.end is not None:
            row.transfer = issue.rows[0]
            if issue.synchronous:
                issue.end_at(row.end)
            elif issue.end_from_wait and issue.rows[0].ended_by is None:
                for each in issue.rows:
                    each.ended_by = row
        if (call := self.thread.found_call) is not None:
            call.saw_wait(row, issue if by_the_job else None)
