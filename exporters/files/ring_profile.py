"""`ring_attention_profile.txt` and `.json`: the same keys and numbers, in the source's notation and as JSON."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from typing import Callable

from rankprof.analysis.report import Report, RingProfile, StepTimes
from rankprof.schema import StepPlan

Schedule = tuple[StepPlan, ...]
_NAMES = [field.removesuffix("_ns") for field in StepTimes._fields]


def render(report: Report) -> dict[str, Iterator[str]]:
    return {
        f"{profile.name}.{suffix}": _document(profile, notation)
        for profile in report.rings
        for suffix, notation in (("txt", _source_notation), ("json", _json))
    }


def _document(profile: RingProfile, notation: Callable[[Schedule], str]) -> Iterator[str]:
    """In pieces, one for each rank and direction. No prefix begins with another, so the keys come out sorted."""
    notation, before = functools.cache(notation), "{\n"  # most ranks have the same schedule
    by_prefix = {f"rank_{mean.rank}_{mean.direction}": mean for mean in profile.means}
    for prefix, mean in sorted(by_prefix.items()):
        lines = [
            f'    "{prefix}_{name}_time_step_{step:03d}(second)": {ns / 1e9:.5f}'
            for step, times in enumerate(mean.steps)
            for name, ns in zip(_NAMES, times)
            if ns is not None
        ]
        yield before + ",\n".join([f"    {json.dumps(prefix)}: {notation(mean.schedule)}", *sorted(lines)])
        before = ",\n"
    yield "\n}\n"


def _lists(step: StepPlan) -> dict[str, object]:
    return {
        "communication_list": list(step.communication),
        "computation_list": None if step.computation is None else list(step.computation),
        "fine_grained_parts_list": None if step.parts is None else [(list(sent), n) for sent, n in step.parts],
    }


def _source_notation(schedule: Schedule) -> str:
    bodies = (",\n".join(f"        {name}={value!r}" for name, value in _lists(step).items()) for step in schedule)
    return "[" + ", ".join(f"Step_{number}(\n{body}\n    )" for number, body in enumerate(bodies)) + "]"


def _json(schedule: Schedule) -> str:
    return "[\n" + ",\n".join(f"        {json.dumps(_lists(step))}" for step in schedule) + "\n    ]"
