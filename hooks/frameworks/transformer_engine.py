"""TransformerEngine's checkpointing, through which Megatron recomputes under FP8 and FP4."""

from __future__ import annotations

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job

_CHECKPOINTS = ("_CheckpointFunction", "forward", "run_function"), ("_CheckpointFrame", "__init__", "recompute_fn")


def attach(job: Job) -> None:
    for name, method, attribute in _CHECKPOINTS:
        owner = loaded("transformer_engine.pytorch.distributed", name)
        if isinstance(owner, type):  # MindSpeed puts an empty stand-in in the module's place
            job.recomputation.follow(owner, method, attribute)
