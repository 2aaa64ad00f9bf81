"""torchtitan. Its model may run inside a replayed graph, so tokens come from its trainer."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import ALONE, Axis, Job


def attach(job: Job) -> None:
    engine = loaded("torchtitan.training_engine", "TrainingEngine")
    if engine is not None:
        _attach_to_engine(job, engine)
    elif loaded("torchtitan") is not None:
        # Before 0.3, the trainer is in the program that is being run.
        for module in ("torchtitan.trainer", "torchtitan.train", "__main__"):
            _attach_to_trainer(job, loaded(module, "Trainer"))


def _attach_to_trainer(job: Job, trainer: Any) -> None:
    def look(trainer: Any, *args: Any, **kwargs: Any) -> None:
        _note_axes(job, trainer.parallel_dims, "batch")
        labels = kwargs.get("labels", args[1] if len(args) > 1 else [])
        # Every context-parallel rank is given the whole sequence, and keeps a share.
        whole = sum(each.numel() for each in (labels if isinstance(labels, list) else [labels]))
        job.counter.add_from_framework(whole // trainer.parallel_dims.cp)

    job.before(trainer, "forward_backward_step", look)
    job.hooks.step(loaded("torchtitan.components.optimizer", "OptimizersContainer"), "step")


def _attach_to_engine(job: Job, engine: Any) -> None:
    """From torchtitan 0.4 on, an engine runs the step."""

    def look(engine: Any, *, microbatch_groups: list[list[Any]], **_: Any) -> None:
        _note_axes(job, engine.parallelism_context, "dp")
        share = engine.config.training.num_tokens_per_microbatch_per_dp_rank // engine.parallelism_context.cp
        job.counter.add_from_framework(share * sum(map(len, microbatch_groups)))

    def look_at_loader(trainer: Any, *args: Any, **kwargs: Any) -> None:
        # Its loader uses Grain, whose iterators are not torch's.
        if (iterator := getattr(trainer.dataloader, "_iterator", None)) is not None:
            job.hooks.fetching(type(iterator), "__next__")

    job.before(engine, "forward_backward", look)
    job.before(loaded("torchtitan.trainer", "Trainer"), "train_step", look_at_loader)
    job.hooks.step(engine, "optim_step")


def _note_axes(job: Job, dims: Any, data_mesh: str) -> None:
    def axis(size: int, mesh: str) -> Axis:
        found = dims.get_optional_mesh(mesh) if size > 1 and hasattr(dims, "get_optional_mesh") else None
        return ALONE if size == 1 else Axis(size, None if found is None else found.get_local_rank())

    if "torchtitan" not in job.noted:
        sizes = {name: getattr(dims, name) for name in ("tp", "pp", "cp", *["ep"] * (dims.ep > 1))}
        job.noted["torchtitan"] = {
            "dp": axis(dims.dp_replicate * dims.dp_shard, data_mesh),
            **{name: axis(size, name) for name, size in sizes.items()},
        }


def axes(job: Job) -> dict[str, Axis]:
    return job.noted.get("torchtitan", {})
