"""What a framework's file is given."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch.distributed as dist
from torch import nn

from rankprof.hooks.core.guard import guarded, tolerating
from rankprof.hooks.core.models import submodules
from rankprof.hooks.core.patches import wrap_call
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.iterations.threaded_generation import ThreadedGeneration
from rankprof.hooks.training.recompute import Recomputation
from rankprof.hooks.training.training_hooks import TrainingHooks


class Axis(NamedTuple):
    size: int
    position: int | None


ALONE = Axis(1, 0)


def axis_of(group: Any) -> Axis:
    return Axis(dist.get_world_size(group), dist.get_rank(group))


class Job:
    def __init__(self, context: Context) -> None:
        self.hooks, self.recomputation = TrainingHooks(context), Recomputation(context)
        self.models, self.counter, self.patches = context.models, context.counter, context.patches
        self.generation, self.inference = context.generation, context.detection.inference
        self.threaded_generation = ThreadedGeneration(context)
        self.says_it_recomputes = False
        self.noted: dict[str, dict[str, Axis]] = {}  # for a framework to keep what it sees in a call

    def modules(self) -> Iterator[nn.Module]:
        for _, module in self.models.alive():
            yield from submodules(module)

    def before(self, owner: Any, name: str, look: Callable[..., None]) -> None:
        """Shows `look` the arguments of each call of a method."""

        @guarded
        def begin(*args: Any, **kwargs: Any) -> None:
            with tolerating(f"what {name} is given"):
                look(*args, **kwargs)

        self.patches.wrap(owner, name, wrap_call(begin))
