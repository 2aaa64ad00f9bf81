"""Megatron-core, Megatron-LM, and MindSpeed, which patches them."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.core.patches import subclasses
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Axis, Job

_AXES = {"dp": "data", "tp": "tensor_model", "pp": "pipeline_model", "cp": "context"}


def attach(job: Job) -> None:
    # Its step may skip the inner optimizer's, or hold several.
    for optimizer in subclasses(loaded("megatron.core.optimizer.optimizer", "MegatronOptimizer")):
        if "step" in vars(optimizer):
            job.hooks.step(optimizer, "step")
    checkpoint = loaded("megatron.core.tensor_parallel.random", "CheckpointFunction")
    if checkpoint is not None:
        job.recomputation.follow(checkpoint, "forward", "run_function")
    job.hooks.saves.wrap(loaded("megatron.training.training"), "save_checkpoint")
    job.hooks.saves.wrap(loaded("megatron.core.dist_checkpointing"), "save")


def configs(job: Job) -> list[Any]:
    kind = loaded("megatron.core.model_parallel_config", "ModelParallelConfig")
    found = (vars(module).get("config") for module in ([] if kind is None else job.modules()))
    return list({id(each): each for each in found if isinstance(each, kind)}.values())


def axes(job: Job) -> dict[str, Axis]:
    state = loaded("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return {}
    job.says_it_recomputes |= any(getattr(config, "recompute_granularity", None) for config in configs(job))
    experts = {"ep": "expert_model"} if any(getattr(each, "num_moe_experts", None) for each in configs(job)) else {}
    return {
        axis: Axis(getattr(state, f"get_{word}_parallel_world_size")(), getattr(state, f"get_{word}_parallel_rank")())
        for axis, word in {**_AXES, **experts}.items()
    }
