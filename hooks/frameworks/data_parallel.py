"""`DistributedDataParallel` and `FullyShardedDataParallel`."""

from __future__ import annotations

from torch.nn.parallel import DistributedDataParallel

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import ALONE, Axis, Job, axis_of


def axes(job: Job) -> dict[str, Axis]:
    kinds = DistributedDataParallel, loaded("torch.distributed.fsdp", "FullyShardedDataParallel") or ()
    for module in job.modules():
        if isinstance(module, kinds):
            inner, across = axis_of(module.process_group), vars(module).get("_inter_node_pg")  # hybrid sharding
            outer = ALONE if across is None else axis_of(across)
            return {"dp": Axis(outer.size * inner.size, (outer.position or 0) * inner.size + (inner.position or 0))}
    return {}


def has_fsdp(job: Job) -> bool:
    """Of either generation."""
    first = loaded("torch.distributed.fsdp", "FullyShardedDataParallel") or ()
    return any(isinstance(module, first) or hasattr(type(module), "_get_fsdp_state") for module in job.modules())
