"""The device's idle share by the vendor's own kernel trace, which shares nothing with rankprof's samples."""

from __future__ import annotations

import contextlib
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")  # Kineto's categories
_ASCEND_PROCESS, _ASCEND_MARKERS = "Ascend Hardware", ("EVENT_", "PROFILING_", "NOTIFY", "SDMA", "WRITE VALUE")


def idle_share(trace: Any) -> float | None:
    """From the first kernel to the last, in a trace of Chrome's format. None if it has no kernel."""
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    hardware = {each["pid"] for each in events if each.get("ph") == "M" and each["args"].get("name") == _ASCEND_PROCESS}
    intervals = sorted(
        (float(each["ts"]), float(each["ts"]) + float(each["dur"]))
        for each in events
        if each.get("ph") == "X"
        and (
            each.get("cat") in _ON_THE_DEVICE
            or (each["pid"] in hardware and not each["name"].upper().startswith(_ASCEND_MARKERS))
        )
    )
    if not intervals:
        return None
    idle_us, reached_us = 0.0, intervals[0][0]
    for start_us, end_us in intervals:
        idle_us, reached_us = idle_us + max(0, start_us - reached_us), max(reached_us, end_us)
    return idle_us / (reached_us - intervals[0][0])


@contextlib.contextmanager
def traced(kind: str, shares: list[float]) -> Iterator[None]:
    """Appends the idle share of the block, if the trace has kernels."""
    api: Any = sys.modules["torch_npu"].profiler if kind == "npu" else torch.profiler
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with api.profile(activities=[getattr(api.ProfilerActivity, kind.upper())]) as profiler:
            yield
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        if path.exists() and (share := idle_share(json.loads(path.read_bytes()))) is not None:
            shares.append(share)
