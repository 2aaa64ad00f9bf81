"""Waits for a Work before the job does, without letting its buffers go any earlier or later than they would."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from rankprof.hooks.comms.issue import Issue
from rankprof.hooks.devices.accelerator import Accelerator

# Taken before any patch, so that our own waits are not seen as the job's.
_native_wait = dist.Work.wait


class Buffers:
    def __init__(self) -> None:
        self._holding: list[Issue] = []

    def wait_early(self, issue: Issue, work: Any, device: Accelerator) -> None:
        """Makes the current stream wait. Whatever hold on the buffers that ends, we take over."""
        if issue.by_future:  # which ends no hold
            work.get_future().wait()
            issue.tensors.clear()
            return
        tensors, holders = issue.tensors, _holders(issue.tensors)
        _native_wait(work)
        let_go = holders is None or holders != _holders(tensors)
        if not let_go and device.wait_ends_stream_use:
            stream, _ = device.current_stream()
            let_go = not device.can_erase_streams
            for tensor in [] if let_go else tensors:
                tensor.record_stream(stream)
                issue.lent.append((weakref.ref(tensor if tensor._base is None else tensor._base), stream))
        if let_go:
            self._holding.append(issue)
            issue.timeline.held.append(tensors)
        else:
            tensors.clear()

    def release(self, issue: Issue) -> None:
        """Call this at the job's own wait."""
        issue.tensors.clear()
        device: Any = issue.timeline.device
        while issue.lent:
            reference, stream = issue.lent.pop()
            if (tensor := reference()) is not None:
                device.erase_stream(tensor, stream)

    def release_finished(self) -> None:
        """A job that takes a Work's future never waits for it. The backend then lets go some time after the end."""
        for issue in self._holding:
            if issue.tensors and issue.end is not None and (issue.end.event is None or issue.end.event.query()):
                issue.tensors.clear()
        self._holding = [issue for issue in self._holding if issue.tensors]


def _holders(tensors: list[Any]) -> list[int] | None:
    return [tensor._use_count() for tensor in tensors] if hasattr(torch.Tensor, "_use_count") else None
