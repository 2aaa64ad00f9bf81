"""`ring_attention_profile.txt` and `.json`: the same keys and numbers, in the source's notation and as JSON."""

from __future__ import annotations

import json
from typing import Callable

from rankprof.analysis.results import Results
from rankprof.analysis.ring import RingProfile, StepTimes
from rankprof.schema import StepPlan

Schedule = tuple[StepPlan, ...]


def file_stem(profile: RingProfile) -> str:
    recomputed = "_recomputed" if profile.recomputed else ""
    return f"ring_attention_profile{recomputed}{f'_{profile.place + 1}' if profile.place else ''}"


def render(results: Results) -> dict[str, str]:
    return {
        f"{file_stem(profile)}.{suffix}": _document(profile, notation)
        for profile in results.rings
        for suffix, notation in (("txt", _source_notation), ("json", _json))
    }


def _document(profile: RingProfile, notation: Callable[[Schedule], str]) -> str:
    entries = {}
    for mean in profile.means:
        prefix = f"rank_{mean.rank}_{mean.direction}"
        entries[prefix] = notation(mean.schedule)
        for step, times in enumerate(mean.steps):
            for field, ns in zip(StepTimes._fields, times):
                if ns is not None:
                    entries[f"{prefix}_{field.removesuffix('_ns')}_time_step_{step:03d}(second)"] = f"{ns / 1e9:.5f}"
    return "{\n" + ",\n".join(f"    {json.dumps(key)}: {entries[key]}" for key in sorted(entries)) + "\n}\n"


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
