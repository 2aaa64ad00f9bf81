"""The device's idle share by the vendor's own kernel trace, which shares nothing with rankprof's samples."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rankprof.analysis.traces.chrome import read_chrome
from rankprof.analysis.traces.intervals import Union


class KernelTime(NamedTuple):
    busy_ns: int
    span_ns: int  # from the first kernel to the last

    @property
    def idle_share(self) -> float:
        return 1 - self.busy_ns / self.span_ns


def kernel_time(path: Path) -> KernelTime | None:
    """Of a trace in Chrome's format. None if it has no kernel."""
    events = read_chrome(path).finish().events
    busy = Union(events.start_ns, events.end_ns)
    return KernelTime(int(busy.ns), int(busy.end_ns[-1] - busy.start_ns[0])) if busy.ns else None


@contextlib.contextmanager
def traced(kind: str, times: list[KernelTime]) -> Iterator[None]:
    """Appends the block's time, if the trace has kernels."""
    api: Any = sys.modules["torch_npu"].profiler if kind == "npu" else torch.profiler
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with api.profile(activities=[getattr(api.ProfilerActivity, kind.upper())]) as profiler:
            yield
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        if path.exists() and (found := kernel_time(path)) is not None:
            times.append(found)
