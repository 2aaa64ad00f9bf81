"""Functional collectives, which DTensor, torch's context parallel and compiled code use.

They bypass the process group's Python methods, and are waited for through their result. We wrap the function that each
operator object calls, which costs far less than a kernel in the dispatcher.
"""

from __future__ import annotations

import functools
from threading import get_ident
from typing import Any, Callable

import torch
import torch.distributed as dist

from rankprof.hooks.comms.dispatcher import Dispatcher, OperatorHook
from rankprof.hooks.comms.transfers import Transfers, Waiting
from rankprof.hooks.comms.work import PendingWork, size_of
from rankprof.hooks.comms.wrappers import collective_operations, transfer_operations
from rankprof.hooks.core.guard import compiling, guarded, skip_dynamo
from rankprof.hooks.core.patches import Function, Patches
from rankprof.hooks.core.tensors import tensors_in

_BATCH = "batch"  # of sends and receives
_OPERATORS = {
    "all_reduce": ("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    "all_gather": ("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced"),
    "reduce_scatter": ("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
    "all_to_all": ("all_to_all_single",),
    "broadcast": ("broadcast", "broadcast_"),
    "send": ("isend",),
    "recv": ("irecv",),
    _BATCH: ("batch_p2p_ops",),
}
_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd")
# Inside attention it matters when a hidden transfer ends, and only the Work of the operator below can say.
_BELOW = {"all_gather": ("_allgather_base_", "allgather_into_tensor_coalesced_"), "all_to_all": ("alltoall_base_",)}
_REAL = (torch.Tensor, torch.nn.Parameter)  # a subclass is being traced, or will call again with what it wraps


def _storages(value: Any) -> list[Any]:
    """A wait may be given a view of a result. A storage's Python object lasts as long as the storage."""
    return [tensor.untyped_storage() for tensor in tensors_in(value) if type(tensor) in _REAL]


class _StandIn:
    """An operator object hashes as its function does, and is a key in the tables of the compiler and of DTensor."""

    def __init__(self, original: Function, make: Callable[[Function], Function]) -> None:
        self._original, self._wrapper = original, skip_dynamo(make(original))

    @skip_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class Functional:
    def __init__(self, transfers: Transfers, dispatcher: Dispatcher, patches: Patches) -> None:
        self._transfers, self._dispatcher, self._tracker = transfers, dispatcher, transfers.tracker
        self._issuing: dict[int, PendingWork] = {}  # by thread
        makers: dict[str, Callable[[Function], Function]] = {"wait_tensor": self._wait}
        for kind, names in _OPERATORS.items():
            makers.update(dict.fromkeys(names, functools.partial(self._collective, kind)))
        self._patches = patches
        for namespace in _NAMESPACES:
            for name, make in makers.items():
                self._wrap(namespace, name, make)  # torch 2.1 has none of them, and calls the Python methods
        self._wrap("_dtensor", "shard_dim_alltoall", functools.partial(self._collective, "all_to_all", waits=True))

    def _wrap(self, namespace: str, name: str, make: Callable[[Function], Function]) -> None:
        packet = getattr(getattr(torch.ops, namespace), name, None)
        for operator in () if packet is None else (packet, packet.default):
            if "_op" in vars(operator):
                self._patches.replace(operator, "_op", _StandIn(operator._op, make))

    def _collective(self, kind: str, original: Function, waits: bool = False) -> Function:
        """An operator that `waits` for its own result returns when the stream has done so."""
        thread, place = self._transfers.thread, 3 if kind == _BATCH else 0

        def issue(*args: Any, **kwargs: Any) -> Any:
            data = args[place] if len(args) > place else None
            first: Any = data[0] if type(data) is list and data else data
            if type(first) not in _REAL or first.is_meta or compiling() or thread.in_wrapper:
                return original(*args, **kwargs)
            pending = self._before(kind, data, (*args, *kwargs.values()), kwargs.get("group_name", args[-1]))
            thread.in_wrapper = True
            self._transfers.issuing_threads.add(get_ident())
            try:
                result = original(*args, **kwargs)
            finally:
                thread.in_wrapper = False
                self._issuing.pop(get_ident(), None)
            if pending is not None:
                self._after(pending, None if waits else result)
            return result

        return issue

    @guarded
    def _before(self, kind: str, data: Any, args: tuple[Any, ...], group: Any) -> PendingWork | None:
        if isinstance(group, str):
            group = torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        if not isinstance(group, dist.ProcessGroup):
            return None
        if kind in (_BATCH, "send", "recv"):
            return self._before_transfers(group, kind, data, args)
        sequence = self._transfers.groups.count_collective(group, kind, data if kind == "all_reduce" else None)
        if not self._tracker.observing:
            return None
        thread = self._transfers.thread
        issue = self._transfers.before(group, collective_operations(kind, [data], args[1:3], sequence))
        if (
            issue is not None
            and kind in _BELOW
            and (thread.marked_pass or (thread.calls and thread.calls[-1].kind.attends))
        ):
            for name in _BELOW[kind]:
                self._dispatcher.hook(name, OperatorHook(self._inner_begins, self._inner_issued))
            self._issuing[get_ident()] = issue
        return issue

    def _before_transfers(self, group: Any, kind: str, data: Any, args: tuple[Any, ...]) -> PendingWork | None:
        names, peers, tensors = (args[0], args[1], data) if kind == _BATCH else ([kind], [args[1]], [data])
        operations = transfer_operations(self._transfers, group, names, tensors, peers)
        return self._transfers.before(group, operations, batched=kind == _BATCH)

    @skip_dynamo
    def _inner_issued(self, issue: PendingWork, work: Any) -> None:
        issue.inner_work = work

    @guarded
    def _inner_begins(self, args: tuple[Any, ...]) -> PendingWork | None:
        issue = self._issuing.get(get_ident())
        if issue is not None:  # the result has been allocated by now, and these are the tensors that travel
            issue.tensors[:] = tensors_in(args[:2])
            issue.allocations = issue.timeline.device.allocations()
        return issue

    @guarded
    def _after(self, issue: PendingWork, result: Any) -> None:
        extra = issue.rows[0].extra
        if extra is not None and len(issue.rows) == 1:
            extra["size_bytes"] = max(extra["size_bytes"], size_of(list(tensors_in(result))))
        self._transfers.after(issue, issue.inner_work, stands_for=_storages(result))
        issue.inner_work = None  # it holds the result, which would then never be freed if the job never waits

    def _wait(self, original: Function) -> Function:
        transfers = self._transfers

        def wait(*args: Any, **kwargs: Any) -> Any:
            waiting = self._before_wait(args) if transfers.unwaited else None
            result = original(*args, **kwargs)
            if waiting is not None:
                transfers.after_wait(waiting)
            return result

        return wait

    @guarded
    def _before_wait(self, args: tuple[Any, ...]) -> Waiting | None:
        storage = next(iter(_storages(args)), None)
        return self._transfers.before_wait(storage) if id(storage) in self._transfers.unwaited else None
