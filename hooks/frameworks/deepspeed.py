"""DeepSpeed."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import ALONE, Axis, Job, axis_of


def attach(job: Job) -> None:
    engine = loaded("deepspeed.runtime.engine", "DeepSpeedEngine")
    job.hooks.step(engine, "_take_model_step")  # `step` is called for every microbatch
    job.hooks.saves.wrap(engine, "save_checkpoint")
    checkpoint = loaded("deepspeed.runtime.activation_checkpointing.checkpointing", "CheckpointFunction")
    if checkpoint is not None:
        job.recomputation.follow(checkpoint, "forward", "run_function")


def axes(job: Job) -> dict[str, Axis]:
    kind = loaded("deepspeed.runtime.engine", "DeepSpeedEngine")
    for module in [] if kind is None else job.modules():
        # A pipeline's engine is never called; its module is.
        grid = vars(module).get("_grid")
        if hasattr(grid, "pipe_parallel_size") and grid is not None:
            return {
                "dp": Axis(grid.data_parallel_size, grid.get_data_parallel_rank()),
                "tp": Axis(grid.slice_parallel_size, grid.get_slice_parallel_rank()),
                "pp": Axis(grid.pipe_parallel_size, grid.get_stage_id()),
            }
        if isinstance(module, kind):
            return _axes_of_engine(vars(module))
    return {}


def _axes_of_engine(state: dict[str, Any]) -> dict[str, Axis]:
    tp, cp = state["mp_world_size"], state.get("sequence_parallel_size", 1)
    experts = [axis_of(group) for group in state["expert_parallel_group"].values()] if state["has_moe_layers"] else []
    return {
        "dp": axis_of(state["data_parallel_group"]) if cp == 1 else Axis(state["seq_dp_world_size"] // cp, None),
        "tp": ALONE if tp == 1 else Axis(tp, state["mpu"].get_model_parallel_rank()),
        "pp": ALONE,
        "cp": ALONE if cp == 1 else Axis(cp, loaded("deepspeed.utils.groups")._get_sequence_parallel_rank()),
        **({"ep": max(experts)} if experts else {}),
    }
