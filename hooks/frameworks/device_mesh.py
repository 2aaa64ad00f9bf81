"""The `DeviceMesh` of a model's parameters, as FSDP2 and tensor parallelism leave them."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from rankprof.hooks.core.guard import tolerating
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import ALONE, Axis, Job
from rankprof.hooks.record.identity import distributed

# The words in a dimension's name that say which axis it is.
_WORDS = {
    "dp": {"dp", "ddp", "fsdp", "hsdp", "data", "batch", "replicate", "shard"},
    "tp": {"tp", "tensor"},
    "pp": {"pp", "pipe", "pipeline"},
    "cp": {"cp", "sp", "context", "sequence"},
    "ep": {"ep", "expert"},
}
_MOST_UNSPLIT = 0.03  # of a rank's weights in linear layers


def axes_of_mesh(mesh: Any) -> dict[str, Axis]:
    found: dict[str, Axis] = {}
    for dimension, name in enumerate(mesh.mesh_dim_names or ()):
        words = set(re.split(r"[^a-z]+", name.lower()))
        meant = [axis for axis, known in _WORDS.items() if words & known]
        if len(meant) == 1:
            size, outer = mesh.size(dimension), found.get(meant[0], Axis(1, 0))
            found[meant[0]] = Axis(outer.size * size, (outer.position or 0) * size + mesh.get_coordinate()[dimension])
    return found


def _root(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    root_of = loaded("torch.distributed.device_mesh", "_mesh_resources", "get_root_mesh")
    return mesh if root_of is None else root_of(mesh)


def axes(job: Job) -> dict[str, Axis]:
    modules: list[Any] = list(job.modules())
    meshes = [
        each.device_mesh for module in modules for each in module._parameters.values() if hasattr(each, "device_mesh")
    ]
    # FSDP2 may be holding its parameters whole just now, as plain tensors.
    sharded = [module._get_fsdp_state() for module in modules if hasattr(type(module), "_get_fsdp_state")]
    groups = [group for state in sharded for group in _parameter_groups(state)]
    meshes += [group.mesh_info.mesh for group in groups]
    if not meshes:
        return {}
    mesh = max(meshes, key=lambda mesh: int(mesh.size()))
    # A root that was unflattened may have a name like "world". The axes' names are then on the meshes made from it.
    found: dict[str, Axis] = {}
    for each in (_root(mesh), *sorted({id(each): each for each in meshes}.values(), key=lambda each: -each.size())):
        found = {**axes_of_mesh(each), **found}
    if found:
        return found
    # A mesh without names is FSDP2's if that is in use. Otherwise only tensor parallelism shards parameters.
    if groups:
        mesh = groups[0].mesh_info.mesh
    elif mesh.ndim > 1:
        return {}
    ranks = mesh.mesh.flatten().tolist()
    return {"dp" if groups else "tp": Axis(len(ranks), ranks.index(mesh.get_rank()))}


@tolerating("the layers that tensor parallelism splits")
def unsplit_layer(job: Job) -> nn.Linear | None:
    """The largest linear layer that each rank of a tensor-parallel group holds whole, if such layers matter."""
    layers = [each for each in job.modules() if isinstance(each, nn.Linear) and "weight" in each._parameters]
    whole = [each for each in layers if not _is_split(each._parameters["weight"])]
    if len(whole) == len(layers) or not distributed() or (size := axes(job).get("tp", ALONE).size) == 1:
        return None
    total, unsplit = (sum(each.in_features * each.out_features for each in part) for part in (layers, whole))
    if unsplit < _MOST_UNSPLIT * (unsplit + (total - unsplit) / size):
        return None
    return max(whole, key=lambda each: each.in_features * each.out_features)


def _is_split(weight: Any) -> bool:
    """FSDP2 shards a weight too, but computes with all of it. Its dimensions of the mesh come first."""
    if not hasattr(weight, "device_mesh") or weight.placements[-1].is_replicate():
        return False
    return not weight.device_mesh.mesh_dim_names or bool(axes_of_mesh(weight.device_mesh).keys() & {"tp", "ep"})


def _parameter_groups(state: Any) -> list[Any]:
    several = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if several is None else several))
