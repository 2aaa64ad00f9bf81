"""`rankprof report --flamegraph`: the sampled stacks in speedscope's format."""

from __future__ import annotations

import re
from typing import Any

import msgspec

from rankprof.analysis.report import StackProfile
from rankprof.schema import Frame
from rankprof.version import VERSION

# How every flame graph of ours starts.
SIGNATURE = re.compile(rb'{"\$schema":"[^"]*","exporter":"rankprof')


def render(name: str, profiles: list[StackProfile]) -> bytes:
    """Each rank has a profile of its host's time in a mean iteration and, on an accelerator, one of the idle part."""
    numbers: dict[Frame, int] = {}

    def sampled(title: str, stacks: list[tuple[Frame, ...]], times_ns: list[float]) -> dict[str, Any]:
        kept = [(stack, round(ns / 1e6, 4)) for stack, ns in zip(stacks, times_ns) if ns > 0]
        return {
            "type": "sampled",
            "name": title,
            "unit": "milliseconds",
            "startValue": 0,
            "endValue": sum(ms for _, ms in kept),
            "samples": [[numbers.setdefault(frame, len(numbers)) for frame in stack] for stack, _ in kept],
            "weights": [ms for _, ms in kept],
        }

    drawn = []
    for rank, stacks, times_ns, idle_ns in profiles:
        drawn.append(sampled(f"rank {rank}: the host's time in an iteration", stacks, times_ns))
        drawn += [] if idle_ns is None else [sampled(f"rank {rank}: while the device is idle", stacks, idle_ns)]
    frames = [{"name": frame.function, "file": frame.file, "line": frame.line} for frame in numbers]
    head = {"$schema": "https://www.speedscope.app/file-format-schema.json", "exporter": f"rankprof@{VERSION}"}
    return msgspec.json.encode({**head, "name": name, "shared": {"frames": frames}, "profiles": drawn})
