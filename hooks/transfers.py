"""Times the sends and receives of a ring pass, and the job's waits for them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from datetime import timedelta
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.gloo import Helpers
from rankprof.hooks.groups import Groups, backend_of
from rankprof.hooks.guard import guarded, hidden
from rankprof.hooks.loop import Loop
from rankprof.hooks.ring import Pass
from rankprof.hooks.timeline import Interval, Mark
from rankprof.schema import TRANSFER, WAIT

_ONE_QUEUE = "with CUDA_DEVICE_MAX_CONNECTIONS=1, comm is known only where the job had to wait for the transfer"
_BLOCKING = "with blocking waits, the end of a transfer cannot be seen"
_NO_STREAM = "there were too many peers to follow, so some comm is known only where the job had to wait"
_OTHER_BACKEND = "the end of a transfer is seen only on NCCL, HCCL and, in a CPU job, gloo"

# Taken before any patch, so that our own waits are not seen as the job's.
_native_wait = dist.Work.wait


class Operation(NamedTuple):
    name: str  # send or recv
    tensor: torch.Tensor
    peer: int  # its rank in the group


class Issue:
    """Operations that share one Work."""

    def __init__(self, batched: bool) -> None:
        self.batched = batched
        self.ring: Pass | None = None
        self.rows: list[Interval] = []
        self.tensors: list[torch.Tensor] = []
        self.lane: Hashable = None  # transfers in one lane run one after another
        self.backend: Any = None
        self.work: weakref.ref[Any] | None = None
        self.end_from_wait = False  # nothing but a wait can show its end
        self.settled = False  # the compute stream has waited for it

    def end_at(self, mark: Mark) -> None:
        for row in self.rows:
            row.end = mark


class Transfers:
    def __init__(self, loop: Loop) -> None:
        self.groups = Groups()
        self.helpers = Helpers()
        self._loop = loop
        self._unwaited: dict[int, Issue] = {}  # by the id of the Work

    # Issuing

    @guarded
    def start_batch(self) -> None:
        self._loop.threads.mine().batch = Issue(batched=True)

    @guarded
    def end_batch(self) -> Issue | None:
        thread = self._loop.threads.mine()
        issue, thread.batch = thread.batch, None
        return issue

    def before(self, group: Any, operations: list[Operation], batched: bool = False) -> Issue | None:
        """Notes operations that are about to be issued. Returns their issue, unless a batch has yet to end."""
        thread, known = self._loop.threads.mine(), self.groups.get(group)
        sequences = [known.count(operation.name, operation.peer) for operation in operations]
        ring = thread.ring
        if ring is None or not ring.alive or not operations or not ring.timeline.reaches_device():
            return None
        issue = thread.batch or Issue(batched)
        if not issue.rows:
            issue.ring, issue.backend = ring, backend_of(group, operations[0].tensor.device)
            issue.lane = known.group if issue.batched else (known.group, operations[0].peer)
        start = issue.rows[0].start if issue.rows else self._mark_issue(ring, issue)
        for (name, tensor, peer), sequence in zip(operations, sequences):
            row = ring.open(TRANSFER, name, start)
            if row is None:
                return None
            issue.rows.append(row)
            issue.tensors.append(tensor)
            row.transfer = issue.rows[0]
            row.extra = {
                "group": known.group,
                "sequence": sequence,
                "peer": known.global_rank(peer),
                "size_bytes": tensor.numel() * tensor.element_size(),
                "payload": ring.saw_transfer(issue.rows[0]),
            }
        return None if issue is thread.batch else issue

    def _mark_issue(self, ring: Pass, issue: Issue) -> Mark:
        """With one work queue, a transfer behind another in its lane holds up everything that is queued after it.

        The job is then waiting, though it called no wait. We put that same wait on the compute stream, where it can
        be timed and is not taken for computation.
        """
        timeline, device = ring.timeline, ring.timeline.device
        if isinstance(device, Accelerator) and device.one_queue and not device.blocking_wait:
            for earlier in list(self._unwaited.values()):
                work = None if earlier.work is None else earlier.work()
                if earlier.lane == issue.lane and earlier.end_from_wait and not earlier.settled and work is not None:
                    wait = ring.open(WAIT, "queued")
                    if wait is not None:
                        self._wait_early(earlier, work, device)
                        earlier.settled = True
                        self._end_wait(ring, wait, earlier)
        return timeline.start_mark()

    @guarded
    def after(self, issue: Issue | None, work: Any) -> Any:
        """Follows an issue to its end. Returns a Work to give the job in place of its own, or None."""
        if issue is None or issue.ring is None or not issue.rows or work is None:
            return None
        timeline, backend = issue.ring.timeline, type(issue.backend).__name__
        device, stand_in = timeline.device, None
        if isinstance(device, Accelerator) and backend == device.backend:
            self._follow_on_device(issue, work, device)
        elif backend == "ProcessGroupGloo" and not device.asynchronous:
            timeout = getattr(issue.backend.options, "_timeout", timedelta(minutes=30))
            stand_in = self.helpers.take(work, timeout, lambda ns: issue.end_at(Mark(ns, ns)), self.around_wait)
            issue.tensors.clear()
        else:
            self._loop.recorder.limit(_OTHER_BACKEND)
            issue.tensors.clear()
        issue.backend = None
        key = id(stand_in or work)
        issue.work = weakref.ref(stand_in or work, lambda _: self._unwaited.pop(key, None))
        self._unwaited[key] = issue
        return stand_in

    def _follow_on_device(self, issue: Issue, work: Any, device: Accelerator) -> None:
        assert issue.ring is not None
        timeline = issue.ring.timeline
        if device.one_queue:
            timeline.note_issue(issue.rows[0].start)
        side = None if device.one_queue or device.blocking_wait else device.side_stream(issue.lane)
        if side is None or not device.is_current():
            self._loop.recorder.limit(
                _BLOCKING if device.blocking_wait else _ONE_QUEUE if device.one_queue else _NO_STREAM
            )
            issue.end_from_wait = not device.blocking_wait
            issue.tensors.clear()
            return
        own, _ = device.current_stream()
        device.set_stream(side)
        try:
            self._wait_early(issue, work, device)
            issue.end_at(timeline.mark())
        finally:
            device.set_stream(own)

    def _wait_early(self, issue: Issue, work: Any, device: Accelerator) -> None:
        """If the wait lets go of the buffers, we hold them until the job's own wait or the transfer's end."""
        assert issue.ring is not None
        holders = _holders(issue.tensors)
        _native_wait(work)
        if device.wait_releases_buffers or holders is None or holders != _holders(issue.tensors):
            issue.ring.timeline.held.append(issue.tensors)
        else:
            issue.tensors.clear()

    # Waiting

    @hidden
    def around_wait(self, work: Any, wait: Callable[[], Any]) -> Any:
        waiting = self._before_wait(work)
        result = wait()
        if waiting is not None:
            self._after_wait(*waiting)
        return result

    @guarded
    def _before_wait(self, work: Any) -> tuple[Pass | None, Interval | None, Issue | None] | None:
        issue, ring = self._unwaited.pop(id(work), None), self._loop.threads.mine().ring
        if ring is None or not ring.alive or not ring.timeline.reaches_device():
            if issue is not None and issue.ring is not None:
                issue.ring.timeline.note_wait()
            return None if issue is None else (None, None, issue)
        ring.saw_wait(None if issue is None else issue.rows[0])
        if issue is not None and issue.settled:
            return None, None, issue
        ring.timeline.note_wait()
        return ring, ring.open(WAIT, ""), issue

    @guarded
    def _after_wait(self, ring: Pass | None, wait: Interval | None, issue: Issue | None) -> None:
        if ring is not None and wait is not None:
            self._end_wait(ring, wait, issue)
        if issue is not None:
            issue.tensors.clear()

    def _end_wait(self, ring: Pass, wait: Interval, issue: Issue | None) -> None:
        ring.timeline.note_wait()
        ring.timeline.close(wait)
        if issue is not None and issue.ring is not None and issue.ring.timeline is ring.timeline:
            wait.transfer = issue.rows[0]
            if issue.end_from_wait:
                for row in issue.rows:
                    row.ended_by = wait


def _holders(tensors: list[Any]) -> list[int] | None:
    return [tensor._use_count() for tensor in tensors] if hasattr(torch.Tensor, "_use_count") else None
