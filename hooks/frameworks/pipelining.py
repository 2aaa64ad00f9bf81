"""`torch.distributed.pipelining`."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Axis, Job


def attach(job: Job) -> None:
    def look(stage: Any, *args: Any, **kwargs: Any) -> None:
        job.noted["pipelining"] = {"pp": Axis(stage.group_size, stage.group_rank)}

    for method in ("forward_one_chunk", "backward_one_chunk"):
        job.before(loaded("torch.distributed.pipelining.stage", "_PipelineStageBase"), method, look)


def axes(job: Job) -> dict[str, Axis]:
    return job.noted.get("pipelining", {})
