"""After a run has run out of memory: the nearest layout or micro-batch that is predicted to fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from rankprof.analysis.predicting.from_runs import measurement_of
from rankprof.analysis.predicting.job import Choice, Job, Refusal
from rankprof.analysis.predicting.predictor import Predictor
from rankprof.analysis.predicting.results import Estimate
from rankprof.analysis.runs.layout import AXES, Layout
from rankprof.analysis.runs.run import Run

_MOST_SPLIT = 64  # along one axis
_MOST_SHORTFALL = 0.15  # by which the model may put the failed layout under what it is known to have needed


class Change(NamedTuple):
    what: str  # such as `micro-batch 2 in place of 4`
    peak_bytes: Estimate
    capacity_bytes: int


def smallest_change(run: Run) -> Change | None:
    """On the same ranks. None if the shape is not known, the model does not explain the failure, or nothing fits."""
    if not any(record.fact("model_shape", dict) for record in run.records):
        return None
    try:
        failed = measurement_of(run)
        has_micro_batch = failed.choice.micro_batch or "micro_batch" in failed.described
        if not (failed.needed_bytes and failed.capacity_bytes and has_micro_batch):
            return None
        # A job without tensor parallelism does not show whether it could split sequences, so that is not counted on.
        predictor = Predictor({"sequence_parallel": False, **failed.described}, [failed], None)
        (described,) = Predictor(failed.described, [], None).predict([failed.choice]).layouts
    except Refusal:
        return None
    # Something else holds the memory then, such as a leak, and another layout would not help.
    if any(described.stages_bytes[at][2] < (1 - _MOST_SHORTFALL) * size for at, size in failed.needed_bytes.items()):
        return None
    was = Choice(failed.choice.layout, failed.choice.key(predictor.job)[-1])
    has_framework = any("Megatron" in (record.fact("layout", dict) or {}).get("sources", ()) for record in run.records)
    choices = [each for each in _neighbours(was, predictor.job, has_framework) if not predictor.why_not(each)]
    if not choices:
        return None
    predicted = {each.config: each for each in predictor.predict(choices).layouts}
    safe = [each for each in choices if predicted[each.label].fits and not predicted[each.label].is_near_limit]
    if not safe:
        return None
    best = min(safe, key=lambda each: (*_size_of_change(was, each), predicted[each.label].peak_bytes))
    return Change(" and ".join(_differences(was, best)), predicted[best.label].peak_bytes, failed.capacity_bytes)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, min(number, _MOST_SPLIT) + 1) if number % each == 0]


def _neighbours(was: Choice, job: Job, can_split: bool) -> Iterator[Choice]:
    """Only under Megatron is another split a matter of arguments. Even there, `cp` needs flash attention."""
    world, (_, *sizes), micro_batch = was.ranks(), was.sizes, was.micro_batch or 1
    is_free = (can_split, can_split and bool(job.experts), can_split, can_split and job.flash_attention)
    options = [
        [each for each in _divisors(world) if size <= each <= 8 * size] or [size] if free else [size]
        for size, free in zip(sizes, is_free)
    ]
    smaller = [micro_batch // each for each in _divisors(micro_batch)[:8]]
    for split in itertools.product(*options):
        if world % math.prod(split) == 0 and split[0] <= max(sizes[0], job.ranks_per_node):
            named = dict(zip(AXES, (world // math.prod(split), *split)))
            for recomputes, size in itertools.product({True, bool(was.layout.recomputes)}, {*smaller, 1}):
                if _differences(was, choice := Choice(Layout.of(named, recomputes), size)):
                    yield choice


def _differences(was: Choice, choice: Choice) -> list[str]:
    """`dp` only takes the ranks that are left."""
    changes = [f"{axis} {new} in place of {old}" for axis, old, new in zip(AXES, was.sizes, choice.sizes) if old != new]
    changes = changes[was.sizes[0] != choice.sizes[0] :]
    if choice.micro_batch != was.micro_batch:
        changes.append(f"micro-batch {choice.micro_batch} in place of {was.micro_batch}")
    return changes + ["recomputation of every layer"] * (choice.layout.recomputes != was.layout.recomputes)


def _size_of_change(was: Choice, choice: Choice) -> tuple[float, ...]:
    """Fewest settings, then fewest doublings. Of equals, a new split comes last, since it may outdate checkpoints."""
    pairs = zip((*was.sizes[1:], was.micro_batch or 1), (*choice.sizes[1:], choice.micro_batch or 1))
    starts_to_recompute = choice.layout.recomputes != was.layout.recomputes
    doublings = round(sum(abs(math.log2(new / old)) for old, new in pairs), 6) + starts_to_recompute
    return len(_differences(was, choice)), doublings, choice.sizes != was.sizes, starts_to_recompute
