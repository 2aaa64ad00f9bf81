"""diffusers. Guidance may call the denoiser twice in a step, so its steps are counted in the scheduler."""

from __future__ import annotations

from rankprof.hooks.core.patches import subclasses
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks.job import Job


def attach(job: Job) -> None:
    for scheduler in subclasses(loaded("diffusers.schedulers.scheduling_utils", "SchedulerMixin")):
        if "step" in vars(scheduler):
            job.before(scheduler, "step", lambda *args, **kwargs: job.counter.add_denoising_step())
