"""The device's idle share by the vendor's own kernel trace, which shares nothing with rankprof's samples."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rankprof.analysis.traces.chrome import read_chrome
from rankprof.analysis.traces.intervals import Union


def idle_share(path: Path) -> float | None:
    """From the first kernel to the last, in a trace of Chrome's format. None if it has no kernel."""
    events = read_chrome(path).finish().events
    busy = Union(events.start_ns, events.end_ns)
    return 1 - busy.ns / int(busy.end_ns[-1] - busy.start_ns[0]) if busy.ns else None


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
        if path.exists() and (share := idle_share(path)) is not None:
            shares.append(share)
