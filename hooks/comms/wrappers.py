"""The wrappers through which the process group's operations, and waits, are seen.

They sit on the group's methods. `dist.isend` and `dist.irecv` must stay as they are: `P2POp` checks their identity, and
callers hold their own references. Outside iterations that have detail, they only count.
"""

from __future__ import annotations

import functools
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch
import torch.distributed as dist

from rankprof.hooks.comms.groups import group_of
from rankprof.hooks.comms.transfers import Transfers
from rankprof.hooks.comms.work import Operation, PendingWork, size_of
from rankprof.hooks.core.guard import guarded, skip_dynamo
from rankprof.hooks.core.patches import Function, Patches, wrap_call
from rankprof.hooks.core.tensors import tensors_in
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.timing.iteration import OpenIteration

# The methods for each kind of collective. No version of torch has them all.
_COLLECTIVES = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
        *("all_gather_single", "all_gather_single_coalesced"),
    ),
    "reduce_scatter": (
        *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
        *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "gather": ("gather", "gather_single", "gather_into_tensor"),
    "barrier": ("barrier", "monitored_barrier"),
    **{name: (name,) for name in ("broadcast", "reduce", "scatter")},
}
_ROOTED = "broadcast", "reduce", "gather", "scatter"
# torch-npu calls these on the backend, and not on the group.
_HCCL_COLLECTIVES = {
    "all_gather_into_tensor_uneven": "all_gather",
    "reduce_scatter_tensor_uneven": "reduce_scatter",
    "alltoallvc": "all_to_all",
}


def wrap_comms(transfers: Transfers, patches: Patches) -> None:
    """Call this again when a device is found: its extension may have been imported since."""
    group, wrapper = dist.ProcessGroup, functools.partial
    for method, name in (("send", "send"), ("recv", "recv"), ("recv_anysource", "recv")):
        patches.wrap(group, method, wrapper(_single, transfers, name, method == name))
    for name, methods in _COLLECTIVES.items():
        for method in methods:
            patches.wrap(group, method, wrapper(_collective, transfers, name))
    # DDP calls this before each forward of a model that has buffers. It returns once the stream has waited.
    patches.wrap(dist, "_broadcast_coalesced", wrapper(_collective, transfers, "broadcast", sized=False))
    # Before CANN 9, and on some chips, torch-npu hands a whole batch to the backend.
    hccl = loaded("torch_npu._C._distributed_c10d", "ProcessGroupHCCL")
    patches.wrap(hccl, "batch_isend_irecv", wrapper(_hccl_batch, transfers))
    for method, name in _HCCL_COLLECTIVES.items():
        patches.wrap(hccl, method, wrapper(_hccl_collective, transfers, name))


class DetailWrappers:
    """Waits and batches need no counting, so their wrappers are in place only round iterations that have detail."""

    def __init__(self, transfers: Transfers, patches: Patches) -> None:
        self._transfers, self._patches, self._on = transfers, Patches(), False
        patches.on_undo(self._patches.undo)
        transfers.tracker.on_begin.append(self._iteration_begins)

    def _iteration_begins(self, iteration: OpenIteration) -> None:
        transfers, tracker = self._transfers, self._transfers.tracker
        if tracker.open and not iteration.detailed:
            return  # the iteration around this one may have detail
        # The next iteration may begin with a wait, and with one work queue every wait matters.
        wanted = iteration.detailed or iteration.phase.sampler.wants(iteration.number + 1)
        if wanted or transfers.unwaited or tracker.recorder.device.one_queue:
            self._put_on()
        elif self._on:
            self._patches.undo()
            self._on = False

    def _put_on(self) -> None:
        transfers, wrap, wrapper, self._on = self._transfers, self._patches.wrap, functools.partial, True
        wrap(dist.ProcessGroup, "_start_coalescing", wrapper(_start_batch, transfers))
        wrap(dist.ProcessGroup, "_end_coalescing", wrapper(_end_batch, transfers))
        wrap(dist.Work, "wait", wrapper(_wait, transfers))
        for stream in (torch.cuda.Stream, loaded("torch_npu.npu.streams", "Stream")):
            wrap(stream, "wait_event", wrapper(_stream_wait, transfers))
        synchronize = wrap_call(transfers.before_synchronize, transfers.after_synchronize)
        for native, kind in ((torch._C, "cuda"), (loaded("torch_npu._C"), "npu")):
            wrap(native, f"_{kind}_synchronize", synchronize)
        wrap(torch._C, "_accelerator_synchronizeDevice", synchronize)


@skip_dynamo
def _followed(transfers: Transfers, pending: PendingWork | None, work: Any) -> Any:
    if pending is None:
        return work
    transfers.after(pending, work)
    # Once a helper has the job's Work, the job must get the stand-in even if we then failed: a second wait would hang.
    stand_in, pending.stand_in = pending.stand_in, None
    return work if stand_in is None else stand_in


def _named_like(method: Function, wrapper: Function) -> Function:
    """For a group whose class is written in Python, pybind11 calls the method again unless its caller has its name."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__name__)
    return wrapper


def _single(transfers: Transfers, name: str, has_peer: bool, original: Function) -> Function:
    tracker, groups = transfers.tracker, transfers.groups.known

    @guarded
    def before(group: Any, tensors: Any, peer: Any) -> PendingWork | None:
        sequence = transfers.groups.count(group, (name, peer))
        tensors = tensors if type(tensors) is list else list(tensors_in(tensors))
        return transfers.before(group, [Operation(name, tensors, size_of(tensors), sequence, peer and int(peer))])

    def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
        peer = None if not has_peer else args[1] if len(args) > 1 else kwargs.get("dstRank", kwargs.get("srcRank"))
        known = groups.get(id(group))
        if tracker.observing or known is None or known.baseline is not None:
            pending = before(group, args[0] if args else kwargs.get("tensors"), peer)
            if tracker.detail is not None:
                return _followed(transfers, pending, original(group, *args, **kwargs))
        else:  # between samples, this count is all that a transfer costs
            known.counts[name, peer] += 1
        transfers.unsampled_issue_ns = perf_counter_ns()
        return original(group, *args, **kwargs)

    return _named_like(original, issue)


def collective_operations(name: str, sides: list[Any], splits: Any, sequence: int) -> list[Operation]:
    """Its size is that of its larger side. An all-to-all with one source and one target is a ring's exchange."""
    each_side = [list(tensors_in(side)) for side in sides]
    tensors = [tensor for side in each_side for tensor in side]
    size_bytes = max(map(size_of, each_side), default=0)
    if name == "all_to_all" and len(splits) == 2 and all(isinstance(each, (list, tuple)) for each in splits):
        sources, targets = ([peer for peer, size in enumerate(each) if size] for each in splits)
        if len(sources) == len(targets) == 1 and len(splits[0]) > 1:
            return [
                Operation("permute_send", tensors, size_bytes, sequence, targets[0]),
                Operation("permute_recv", [], size_bytes, sequence, sources[0]),
            ]
    return [
        Operation(name, tensors, size_bytes, sequence, None, _rows(sides, splits) if name == "all_to_all" else None)
    ]


def _rows(sides: list[Any], splits: Any) -> tuple[int, int] | None:
    """How many rows an all-to-all sends and receives, if it has splits of its own and moves floating-point values."""
    given = sides[-1] if sides else None
    if isinstance(given, (list, tuple)):  # its sides have a tensor for each peer
        received, sent = ([len(each) for each in side if each.dim()] for side in (sides[0], given))
        is_uneven = len({*sent, *received}) > 1 and given[0].is_floating_point()
        return (sum(sent), sum(received)) if is_uneven else None
    if given is None or not given.dim() or not given.is_floating_point() or len(splits) < 2:
        return None
    if not any(hasattr(each, "__len__") and len(each) for each in splits):
        return None
    return len(given), len(sides[0]) if len(sides) > 1 else int(sum(splits[0]))


def _collective(transfers: Transfers, name: str, original: Function, sized: bool = True) -> Function:
    """If it is `sized`, ranks can be compared by its first argument."""
    tracker, thread, groups = transfers.tracker, transfers.thread, transfers.groups.known
    has_root = sized and name in _ROOTED

    @guarded
    def before(group: Any, args: tuple[Any, ...]) -> PendingWork | None:
        sequence = transfers.groups.count_collective(group, name, args[0] if args and sized else None)
        if has_root and args and (root := getattr(args[-1], "rootRank", -1)) >= 0:
            groups[id(group)].calls.note_root(root)
        if not tracker.observing:
            return None
        sides = [each for each in args[:2] if isinstance(each, (torch.Tensor, list, tuple))]
        synchronous = name == "barrier" or (bool(args) and getattr(args[-1], "asyncOp", True) is False)
        return transfers.before(group, collective_operations(name, sides, args[2:4], sequence), False, synchronous)

    def issue(process_group: Any, *args: Any, **kwargs: Any) -> Any:  # `_broadcast_coalesced` takes it by this name
        group, pending = process_group, None
        known = groups.get(id(group))
        if tracker.observing or has_root or known is None or known.baseline is not None:
            pending = before(group, (*args, *kwargs.values()))
        else:  # between samples, this is all that a collective costs
            known.calls.add(name, args[0] if args and sized else None)
            if not transfers.dispatcher_is_hooked:
                return original(group, *args, **kwargs)
        transfers.issuing_threads.add(get_ident())
        thread.in_wrapper = True
        try:
            work = original(group, *args, **kwargs)
        finally:
            thread.in_wrapper = False
        return _followed(transfers, pending, work)

    return _named_like(original, issue)


def _start_batch(transfers: Transfers, original: Function) -> Function:
    tracker = transfers.tracker

    def start(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if tracker.observing:
            transfers.start_batch()
        return result

    return start


def _end_batch(transfers: Transfers, original: Function) -> Function:
    tracker = transfers.tracker

    def end(*args: Any, **kwargs: Any) -> Any:
        pending = None if tracker.detail is None else transfers.end_batch()
        return _followed(transfers, pending, original(*args, **kwargs))

    return end


def transfer_operations(
    transfers: Transfers, group: Any, names: list[str], tensors: list[Any], peers: list[int]
) -> list[Operation]:
    """Counts and describes some sends and receives, which may be called `isend` and `irecv`."""
    return [
        Operation(name, [tensor], size_of([tensor]), transfers.groups.count(group, (name, peer)), peer)
        for name, tensor, peer in zip((name.removeprefix("i") for name in names), tensors, peers)
    ]


def _hccl_batch(transfers: Transfers, original: Function) -> Function:
    @guarded
    def before(backend: Any, names: list[str], tensors: list[Any], peers: list[int]) -> PendingWork | None:
        group = group_of(backend, tensors[0].device) if tensors else None
        if group is None:
            return None
        return transfers.before(group, transfer_operations(transfers, group, names, tensors, peers), batched=True)

    def issue(*args: Any, **kwargs: Any) -> Any:
        pending = before(*args, **kwargs)
        return _followed(transfers, pending, original(*args, **kwargs))

    return issue


def _hccl_collective(transfers: Transfers, name: str, original: Function) -> Function:
    @guarded
    def before(backend: Any, *args: Any, **kwargs: Any) -> PendingWork | None:
        sides = [*args, *kwargs.values()][:2]
        group = group_of(backend, sides[0].device) if sides and isinstance(sides[0], torch.Tensor) else None
        if group is None:
            return None
        sequence = transfers.groups.count_collective(group, name)
        return transfers.before(group, collective_operations(name, sides, (), sequence))

    def issue(*args: Any, **kwargs: Any) -> Any:
        pending = before(*args, **kwargs)
        return _followed(transfers, pending, original(*args, **kwargs))

    return issue


def _wait(transfers: Transfers, original: Function) -> Function:
    tracker = transfers.tracker

    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        if tracker.detail is None and not transfers.unwaited:
            transfers.unsampled_issue_ns = 0
            return original(work, *args, **kwargs)
        return transfers.around_wait(work, functools.partial(original, work, *args, **kwargs))

    return wait


def _stream_wait(transfers: Transfers, original: Function) -> Function:
    tracker = transfers.tracker

    def wait_event(stream: Any, *args: Any, **kwargs: Any) -> Any:
        waiting = None if tracker.detail is None else transfers.before_stream_wait(stream)
        result = original(stream, *args, **kwargs)
        if waiting is not None:
            transfers.after_wait(waiting)
        return result

    return wait_event
