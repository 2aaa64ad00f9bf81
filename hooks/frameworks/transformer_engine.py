"""TransformerEngine's checkpointing, through which Megatron recomputes under FP8 and FP4."""

from __future__ import annotations

from rankprof.hooks.frameworks.job import Axis, Job
from rankprof.hooks.upstream import loaded


def attach(job: Job) -> None:
    module = loaded("transformer_engine.pytorch.distributed")
    if module is not None:
        job.recomputation.follow(getattr(module, "_CheckpointFunction", None), "forward", "run_function")
        job.recomputation.follow(getattr(module, "_CheckpointFrame", None), "__init__", "recompute_fn")


def axes(job: Job) -> dict[str, Axis]:
    return {}
