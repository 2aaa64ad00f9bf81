"""Sees when a transfer ends on an accelerator, where that can be done without changing the job.

HCCL says which stream carries a transfer, so we record an event there. NCCL does not, so a side stream of ours has to
call `Work.wait` before the job does. That call does more than wait: it lets go of a collective's tensors, and may take
the Work out of the registry that `wait_tensor` reads. We make it only where we know all that it will do.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist

from rankprof.hooks.comms.work import PendingWork
from rankprof.hooks.devices.accelerator import Accelerator
from rankprof.hooks.record.recorder import Recorder

# Taken before any patch, so that our own waits are not seen as the job's.
_native_wait = dist.Work.wait

_ONLY_IF_WAITED = "comm is known only where the job had to wait for the transfer"
_ONE_QUEUE = f"with CUDA_DEVICE_MAX_CONNECTIONS=1, {_ONLY_IF_WAITED}"
_FEW_QUEUES = f"the job's streams take all the work queues, so {_ONLY_IF_WAITED}; CUDA_DEVICE_MAX_CONNECTIONS adds more"
_BLOCKING = "with blocking waits, the end of a transfer cannot be seen"
_UNSAFE = f"some transfers could not be followed safely, so their {_ONLY_IF_WAITED}"


class TransferEnds:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._holding: list[PendingWork] = []
        # For each kind of collective in each lane: whether the job has called `wait` on every one so far.
        self._always_waited: dict[Hashable, bool] = {}

    def follow(self, issue: PendingWork, work: Any, backend: Any, device: Accelerator, dry_run: bool) -> None:
        """In a `dry_run`, which is left out of the timings, we only learn the job's streams and habits."""
        timeline, name = issue.timeline, type(backend).__name__
        if name != device.backend:
            self._leave_to_the_wait(issue, f"rankprof cannot follow {name}, so {_ONLY_IF_WAITED}")
        elif (number := device.backend_stream(backend, issue.lone_peer)) is not None:
            issue.tensors.clear()
            issue.end_at(timeline.mark(number))
        elif device.blocking_wait:
            issue.tensors.clear()
            self._recorder.note_unmeasured(_BLOCKING)
        else:
            device.note_stream(issue.lane)
            issue.may_wait_early = work is not None and self._is_safe_to_wait(issue, device)
            self._follow_on_side_stream(issue, work, device, dry_run)

    def _is_safe_to_wait(self, issue: PendingWork, device: Accelerator) -> bool:
        if not device.allows_early_waits:
            return False
        if issue.point_to_point or issue.by_future:  # waiting for these frees no tensor
            return True
        # A collective that allocated has inner buffers, which Python cannot hold. For one that the job never waits
        # for, as in a DDP comm hook, we could not tell when the backend would have let its tensors go.
        return (
            hasattr(torch.Tensor, "_use_count")
            and self._always_waited.get(_kind(issue), False)
            and issue.allocations is not None
            and issue.allocations == device.allocations()
        )

    def _follow_on_side_stream(self, issue: PendingWork, work: Any, device: Accelerator, dry_run: bool) -> None:
        if device.one_queue:
            # If the next transfer in its lane has to wait for this one, the tensors are needed then.
            self._leave_to_the_wait(issue, _ONE_QUEUE, issue.may_wait_early and not issue.point_to_point)
        elif dry_run:
            self._leave_to_the_wait(issue, None)
        elif not (issue.may_wait_early and device.is_current()) or _waits_are_registered():
            self._leave_to_the_wait(issue, _UNSAFE)
        elif (side := device.side_stream(issue.lane)) is None:
            self._leave_to_the_wait(issue, _FEW_QUEUES)
        else:
            own, _ = device.current_stream()
            device.set_stream(side)
            try:
                self.wait_early(issue, work)
                issue.end_at(issue.timeline.mark())
            finally:
                device.set_stream(own)

    def _leave_to_the_wait(self, issue: PendingWork, reason: str | None, keep_tensors: bool = False) -> None:
        issue.end_from_wait = True
        if reason is not None:
            self._recorder.note_unmeasured(reason)
        if issue.by_future or not keep_tensors:
            issue.tensors.clear()

    def can_wait_early(self, issue: PendingWork) -> bool:
        return issue.may_wait_early and not _waits_are_registered()

    def wait_early(self, issue: PendingWork, work: Any) -> None:
        """Makes the current stream wait. That may let NCCL free the tensors, so we keep them until the job waits."""
        if issue.by_future:
            work.get_future().wait()
            issue.tensors.clear()
            return
        tensors, holders = issue.tensors, _holders(issue.tensors)
        _native_wait(work)
        if holders == _holders(tensors):
            tensors.clear()
        else:
            self._holding.append(issue)
            issue.timeline.held.append(tensors)

    def waited(self, issue: PendingWork) -> None:
        """Call this at the job's own wait."""
        issue.tensors.clear()
        self._always_waited.setdefault(_kind(issue), True)

    def dropped(self, issue: PendingWork) -> None:
        """Call this when the job lets go of a Work that it never waited for."""
        self._always_waited[_kind(issue)] = False

    def release_finished(self) -> None:
        """At each new operation, the backend lets go of the tensors of those that have ended. So do we."""
        for issue in self._holding:
            if issue.tensors and issue.end is not None and (issue.end.event is None or issue.end.event.query()):
                issue.tensors.clear()
        self._holding = [issue for issue in self._holding if issue.tensors]


def _kind(issue: PendingWork) -> Hashable:
    return issue.lane, issue.rows[0].name, issue.by_future


def _holders(tensors: list[Any]) -> list[int]:
    return [tensor._use_count() for tensor in tensors if hasattr(tensor, "_use_count")]


def _waits_are_registered() -> bool:
    """In this mode any `Work.wait` unregisters the Work, and the job's `wait_tensor` would then wait for nothing."""
    mode = getattr(torch._C._distributed_c10d, "_allow_inflight_collective_as_graph_input", None)
    return torch.__version__ >= "2.6" if mode is None else bool(mode())
