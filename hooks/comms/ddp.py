"""Times DDP's gradient reductions. Its reducer issues them and waits for them from C++, at the end of backward.

We never register a comm hook, which the job may need for itself. So they are seen through the dispatcher.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankprof.hooks.comms.dispatcher import Dispatcher, OperatorHook
from rankprof.hooks.comms.reductions import Reductions
from rankprof.hooks.comms.transfers import Transfers, Waiting
from rankprof.hooks.comms.work import Operation, PendingWork, size_of
from rankprof.hooks.core.guard import guarded, skip_dynamo
from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.timing.timeline import in_backward
from rankprof.hooks.training.backward import nodes_of
from rankprof.schema import REDUCTION, STREAM_WAIT

_NO_BUCKETS = "this PyTorch hides DDP's reductions, so only the wait for them at the end of backward is recorded"


def _at_end_of_backward(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


class Ddp:
    def __init__(self, transfers: Transfers, dispatcher: Dispatcher, patches: Patches) -> None:
        self._transfers, self._tracker = transfers, transfers.tracker
        self.reductions = Reductions(transfers, dispatcher, OperatorHook(self._before, self._after))
        self._timing_end = False  # we are timing the end of the backward that is running
        self._has_timed = False
        self._buckets: list[PendingWork] = []
        self._uncounted: weakref.ref[Any] | None = None  # DDP's group, if its reductions cannot be seen
        patches.wrap(DistributedDataParallel, "_post_forward", self._wrapper)

    def _wrapper(self, original: Function) -> Function:
        def post_forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            output = original(model, *args, **kwargs)
            self._after_forward(model, output)
            return output

        return post_forward

    @guarded
    def _after_forward(self, model: Any, output: Any) -> None:
        tracker = self._tracker
        self._timing_end &= in_backward()  # a backward that raised has left it set
        if not self.reductions.prepare(model):
            tracker.recorder.note_unmeasured(_NO_BUCKETS)
            self._uncounted = weakref.ref(model.process_group)
        if (tracker.detail is not None or self._uncounted is not None) and model.require_backward_grad_sync:
            for node in nodes_of(output):
                node.register_prehook(self._output_reached)

    @guarded
    def _output_reached(self, gradients: Any) -> None:
        if not self._timing_end:
            self._timing_end = self._has_timed = True
            _at_end_of_backward(self._before_reducer)

    @guarded
    def _before_reducer(self) -> None:
        """Callbacks run in order. The reducer queued its own after this one, and ours for the end comes after that."""
        self._timing_end = False
        if self._uncounted is not None and (group := self._uncounted()) is not None:
            self._transfers.groups.count_collective(group, "all_reduce")  # so that a hang shows who is behind
        waiting = self._transfers.before_wait(None, STREAM_WAIT if self._buckets else "")
        if waiting is not None:
            _at_end_of_backward(functools.partial(self._after_reducer, waiting))

    @guarded
    def _after_reducer(self, waiting: Waiting) -> None:
        buckets, self._buckets = self._buckets, []
        # Buckets are reduced in order, so this wait shows the end of the last.
        self._transfers.after_wait(waiting._replace(issue=buckets[-1] if buckets else None))
        for bucket in buckets:
            self._transfers.after_wait(Waiting(None, None, bucket))

    @skip_dynamo
    def _after(self, issue: PendingWork, work: Any) -> None:
        issue.inner_work, issue.by_future = work, True
        self._transfers.after(issue, work)

    @guarded
    def _before(self, args: tuple[Any, ...]) -> PendingWork | None:
        if self._transfers.thread.in_wrapper:
            return None
        tensors, group = list(args[0]), dist.ProcessGroup.unbox(args[1])
        known = self._transfers.groups.get(group)
        sequence = known.calls.count
        known.calls.add_unseen(REDUCTION)
        # Outside a backward we do not read the group's counter, so only the hook can see this reduction.
        self.reductions.pinned |= known.baseline is None
        if self._tracker.detail is None or not in_backward() or not self._has_timed:
            return None
        issue = self._transfers.before(group, [Operation("all_reduce", tensors, size_of(tensors), sequence)])
        if issue is not None:
            self._buckets = [*(each for each in self._buckets if each.timeline is issue.timeline), issue]
        return issue
