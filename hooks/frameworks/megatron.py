"""Megatron-core, Megatron-LM, and MindSpeed, which patches them."""

from __future__ import annotations

from rankprof.hooks.frameworks.job import Axis, Job
from rankprof.hooks.patches import loaded, subclasses

_AXES = {"dp": "data", "tp": "tensor_model", "pp": "pipeline_model", "cp": "context"}


def attach(job: Job) -> None:
    # Its step may skip the inner optimizer's, or hold several.
    for optimizer in subclasses(loaded("megatron.core.optimizer.optimizer", "MegatronOptimizer")):
        if "step" in vars(optimizer):
            job.taps.step(optimizer, "step")
    checkpoint = loaded("megatron.core.tensor_parallel.random", "CheckpointFunction")
    if checkpoint is not None:
        job.recomputation.follow(checkpoint, "forward", "run_function")
    job.taps.saving(loaded("megatron.training.training"), "save_checkpoint")
    job.taps.saving(loaded("megatron.core.dist_checkpointing"), "save")


def axes(job: Job) -> dict[str, Axis]:
    state = loaded("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return {}
    configs = [config for module in job.modules() if (config := vars(module).get("config")) is not None]
    job.says_it_recomputes |= any(getattr(config, "recompute_granularity", None) for config in configs)
    experts = {"ep": "expert_model"} if any(getattr(config, "num_moe_experts", None) for config in configs) else {}
    return {
        axis: Axis(getattr(state, f"get_{word}_parallel_world_size")(), getattr(state, f"get_{word}_parallel_rank")())
        for axis, word in {**_AXES, **experts}.items()
    }
