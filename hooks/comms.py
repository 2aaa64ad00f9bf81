"""The wrappers through which sends, receives and waits are seen.

They sit on the process group's methods. `dist.isend` and `dist.irecv` must stay as they are: `P2POp` checks their
identity, and callers hold their own references.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch.distributed as dist

from rankprof.hooks.groups import group_of
from rankprof.hooks.guard import guarded
from rankprof.hooks.patches import Function, Patches
from rankprof.hooks.transfers import Issue, Operation, Transfers

_NEEDED_FOR = "transfers"


def wrap_comms(transfers: Transfers, patches: Patches) -> None:
    """Call this again when a device is found: its extension may have been imported since."""
    for name in ("send", "recv"):
        patches.wrap(dist.ProcessGroup, name, functools.partial(_single, transfers, name), _NEEDED_FOR)
    patches.wrap(dist.ProcessGroup, "_start_coalescing", functools.partial(_start_batch, transfers), _NEEDED_FOR)
    patches.wrap(dist.ProcessGroup, "_end_coalescing", functools.partial(_end_batch, transfers), _NEEDED_FOR)
    patches.wrap(dist.Work, "wait", functools.partial(_wait, transfers), _NEEDED_FOR)
    # Before CANN 9, and on some chips, torch-npu hands a whole batch to the backend.
    hccl = getattr(sys.modules.get("torch_npu._C._distributed_c10d"), "ProcessGroupHCCL", None)
    patches.wrap(hccl, "batch_isend_irecv", functools.partial(_hccl_batch, transfers), None)


def _single(transfers: Transfers, name: str, original: Function) -> Function:
    @guarded
    def before(group: Any, *args: Any, **kwargs: Any) -> Issue | None:
        tensors = args[0] if args else kwargs.get("tensors")
        peer = args[1] if len(args) > 1 else kwargs.get("dstRank", kwargs.get("srcRank"))
        if not tensors or peer is None:
            return None
        return transfers.before(group, [Operation(name, tensors[0], int(peer))])

    def issue(*args: Any, **kwargs: Any) -> Any:
        pending = before(*args, **kwargs)
        work = original(*args, **kwargs)
        return work if pending is None else transfers.after(pending, work) or work

    return issue


def _start_batch(transfers: Transfers, original: Function) -> Function:
    def start(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        transfers.start_batch()
        return result

    return start


def _end_batch(transfers: Transfers, original: Function) -> Function:
    def end(*args: Any, **kwargs: Any) -> Any:
        pending = transfers.end_batch()
        work = original(*args, **kwargs)
        return transfers.after(pending, work) or work

    return end


def _hccl_batch(transfers: Transfers, original: Function) -> Function:
    @guarded
    def before(backend: Any, names: list[str], tensors: list[Any], peers: list[int]) -> Issue | None:
        group = group_of(backend, tensors[0].device) if tensors else None
        if group is None:
            return None
        operations = [
            Operation(name.removeprefix("i"), tensor, peer) for name, tensor, peer in zip(names, tensors, peers)
        ]
        return transfers.before(group, operations, batched=True)

    def issue(*args: Any, **kwargs: Any) -> Any:
        pending = before(*args, **kwargs)
        work = original(*args, **kwargs)
        transfers.after(pending, work)
        return work

    return issue


def _wait(transfers: Transfers, original: Function) -> Function:
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        return transfers.around_wait(work, functools.partial(original, work, *args, **kwargs))

    return wait
