"""torchtitan. Its model may run inside a replayed graph, so tokens come from its trainer."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.frameworks.job import ALONE, Axis, Job
from rankprof.hooks.patches import loaded


def attach(job: Job) -> None:
    trainer = loaded("torchtitan.trainer", "Trainer") or loaded("torchtitan.train", "Trainer")

    def look(trainer: Any, *args: Any, **kwargs: Any) -> None:
        if "torchtitan" not in job.noted:
            job.noted["torchtitan"] = _axes(trainer.parallel_dims)
        labels = kwargs.get("labels", args[1] if len(args) > 1 else [])
        # Every context-parallel rank is given the whole sequence, and keeps a share.
        whole = sum(each.numel() for each in (labels if isinstance(labels, list) else [labels]))
        job.saw_tokens(whole // trainer.parallel_dims.cp)

    job.before(trainer, "forward_backward_step", look)
    job.taps.step(loaded("torchtitan.components.optimizer", "OptimizersContainer"), "step")


def _axes(dims: Any) -> dict[str, Axis]:
    def axis(size: int, mesh: str) -> Axis:
        found = dims.get_optional_mesh(mesh) if size > 1 and hasattr(dims, "get_optional_mesh") else None
        return ALONE if size == 1 else Axis(size, None if found is None else found.get_local_rank())

    sizes = {name: getattr(dims, name) for name in ("tp", "pp", "cp", *["ep"] * (dims.ep > 1))}
    return {
        "dp": axis(dims.dp_replicate * dims.dp_shard, "batch"),
        **{name: axis(n, name) for name, n in sizes.items()},
    }


def axes(job: Job) -> dict[str, Axis]:
    return job.noted.get("torchtitan", {})
