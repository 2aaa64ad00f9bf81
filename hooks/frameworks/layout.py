"""Asks the frameworks that the job has loaded how it is laid out, and records what they say."""

from __future__ import annotations

import sys
from typing import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from rankprof.hooks.core.guard import tolerating
from rankprof.hooks.core.models import is_compiled, trainable_bytes
from rankprof.hooks.core.upstream import losses
from rankprof.hooks.devices.choice import choose_devices
from rankprof.hooks.frameworks import FRAMEWORKS, data_parallel, transformers
from rankprof.hooks.frameworks.fused import fused_communication
from rankprof.hooks.frameworks.job import Axis, Job
from rankprof.hooks.frameworks.model_shape import shape_of
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.record.identity import distributed, group_timeouts_s
from rankprof.text import say_once


class Layout:
    def __init__(self, tracker: IterationTracker, job: Job) -> None:
        self._tracker, self._recorder, self._job = tracker, tracker.recorder, job
        self.on_import: list[Callable[[], None]] = [job.hooks.attach, job.recomputation.follow_compiler]
        self.on_describe: list[Callable[[], None]] = []
        tracker.on_end.append(self._iteration_ended)
        # A framework's first step must be wrapped before it is called, and its layout asked for before it is gone.
        self._recorder.on_open += self.attach, self.describe
        job.hooks.on_optimizer = self.attach  # a job resumes before it calls its model
        self._modules_seen = 0
        self._recomputes = False
        self._axes: dict[str, Axis] = {}
        self._sources: list[str] = []
        transformers.prepare(job)

    def attach(self) -> None:
        """Wraps what the job has imported since the last call."""
        if len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            for action in self.on_import:
                action()
            for name, framework in FRAMEWORKS.items():
                with tolerating(f"the calls of {name}"):
                    if hasattr(framework, "attach"):
                        framework.attach(self._job)
            for feature, cause in losses().items():
                say_once(f"not recording {feature}, as {cause}")
                self._recorder.note_unmeasured(f"the run leaves out {feature}, as {cause}")

    def _iteration_ended(self, iteration: object) -> None:
        """A layout is settled early, so we look at it after iterations 1, 2, 4, 8 and so on."""
        self.attach()
        count = self._tracker.ended
        if count & (count - 1) == 0 or self._job.recomputation.seen != self._recomputes:
            self.describe()

    def describe(self) -> None:
        job, recorder = self._job, self._recorder
        self._recomputes = job.recomputation.seen
        recorder.follow(choose_devices(job.models))
        # Once the process group is gone, so are the frameworks' answers.
        if distributed():
            self._ask_frameworks()
            with tolerating("the timeouts of process groups"):
                recorder.set_fact("timeouts_s", group_timeouts_s(torch.device(recorder.device.label)))
        recomputes = job.says_it_recomputes or job.recomputation.happens
        layout = {
            "sizes": {name: axis.size for name, axis in self._axes.items()},
            "coordinates": {name: axis.position for name, axis in self._axes.items()},
            "recomputation": bool(recomputes),
            "recomputation_is_certain": recomputes or (recomputes is not None and not job.hooks.saw_nested_backward),
            "replicated": any(isinstance(module, DistributedDataParallel) for _, module in job.models.alive()),
            "fully_sharded": data_parallel.has_fsdp(job),
            "sources": list(self._sources),
        }
        recorder.set_fact("layout", layout)
        recorder.set_fact("fused_communication", fused_communication(job) or None)
        for model, module in job.models.alive()[:1]:
            recorder.set_fact("model", {"dtype": model.dtype, "compile": is_compiled(module)})
        if trained := [module for model, module in job.models.alive() if model.trained]:
            recorder.set_fact("trainable_bytes", trainable_bytes(trained))
        with tolerating("the shape of the model"):
            # With several models, as a student and its teacher, no one shape accounts for the job.
            models = [each for each in job.models.alive() if each[0].has_embedding or each[0].trained]
            if models:
                shape = shape_of(models[0][1], models[0][0].dtype)
                several = {"uncovered": "several models"} if len(models) > 1 else {}
                recorder.set_fact("model_shape", shape and {**several, **shape})
        for action in self.on_describe:
            action()

    def _ask_frameworks(self) -> None:
        axes: dict[str, Axis] = {}
        sources = []
        for name, framework in FRAMEWORKS.items():
            with tolerating(f"the layout from {name}"):
                given = framework.axes(self._job) if hasattr(framework, "axes") else {}
                new = {key: axis for key, axis in given.items() if key not in axes}
                if new:
                    axes.update(new)
                    sources.append(name)
        if len(axes) >= len(self._axes):
            self._axes, self._sources = axes, sources
