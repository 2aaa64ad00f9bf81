"""diffusers. A pipeline works for a while before it calls a model, and guidance may call one twice in a step."""

from __future__ import annotations

from typing import Any

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import subclasses, wrap_call
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job


def attach(job: Job) -> None:
    @guarded
    def begin(*args: Any, **kwargs: Any) -> object:
        job.inference.wrapped_call_begins(owner := object())
        return owner

    @guarded
    def end(owner: object, error: BaseException | None, result: object) -> None:
        job.inference.part_ended(owner, error is not None)

    for pipeline in subclasses(loaded("diffusers.pipelines.pipeline_utils", "DiffusionPipeline")):
        if "__call__" in vars(pipeline):
            job.patches.wrap(pipeline, "__call__", wrap_call(begin, end))
    for scheduler in subclasses(loaded("diffusers.schedulers.scheduling_utils", "SchedulerMixin")):
        if "step" in vars(scheduler):
            job.before(scheduler, "step", lambda *args, **kwargs: job.counter.add_denoising_step())
