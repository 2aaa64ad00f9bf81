"""The device under test: work of a chosen length, and a stopwatch that shares nothing with rankprof's timers."""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist

import rankprof
from rankprof.analysis.diagnosis import report_of
from rankprof.analysis.runs.folders import find_runs
from rankprof.analysis.runs.run import Run
from rankprof.hooks.devices import accelerator_in_use
from rankprof.hooks.devices.cpu import Cpu
from rankprof.loading import LoadedRun
from rankprof.local_job import join
from rankprof.schema import PROFILER_ERROR, latest_link, record_name

REPEATS = 7


def _idle_share(run: Run) -> float | None:
    phase = report_of(run).main
    if phase is None or phase.breakdown is None or not phase.step_ns:
        return None
    return phase.breakdown.whole.idle_ns / phase.step_ns


class Bench:
    def __init__(self) -> None:
        self.device = join()
        self.api: Any = None if self.device.type == "cpu" else getattr(torch, self.device.type)
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.simulated = "DEVSIM_LIBRARY" in os.environ
        self._shared = 0
        self._units_per_ms = 1.0
        if self.api is not None:
            self._matrix = torch.ones(512, 512, device=self.device)
            self._units_per_ms = 1e5 if hasattr(self.api, "_sleep") else 1
            for _ in range(2):
                self._units_per_ms *= 20 / self.measure_ms(lambda: self.work(20))
        known = accelerator_in_use() or Cpu()
        self.hardware, self.one_queue = known.hardware() or known.label, known.one_queue
        self.peak_bytes: int | None = None  # these three are from the last profile
        self.idle_share: float | None = None
        self._tables: dict[str, dict[str, list[Any]]] = {}

    def work(self, ms: float) -> None:
        if self.api is None:
            time.sleep(ms / 1e3)
        elif hasattr(self.api, "_sleep"):
            self.api._sleep(max(1, round(ms * self._units_per_ms)))
        else:
            for _ in range(max(1, round(ms * self._units_per_ms))):
                self._matrix @ self._matrix

    def synchronize(self) -> None:
        if self.api is not None:
            self.api.synchronize()

    def time_ms(self, function: Callable[[], object]) -> float:
        self.synchronize()
        began = time.monotonic()
        function()
        self.synchronize()
        return (time.monotonic() - began) * 1e3

    def measure_ms(self, function: Callable[[], object]) -> float:
        return statistics.median(self.time_ms(function) for _ in range(REPEATS))

    def from_all(self, value: Any) -> list[Any]:
        """Through the store, so that it rests on none of what is being checked."""
        if self.ranks == 1:
            return [value]
        self._shared += 1
        store = dist.distributed_c10d._get_default_store()
        store.set(f"doctor/{self._shared}/{self.rank}", json.dumps(value))
        return [json.loads(store.get(f"doctor/{self._shared}/{rank}")) for rank in range(self.ranks)]

    @contextlib.contextmanager
    def profiled(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory() as own:
            shared = self.from_all(own)[0]
            root = Path(shared if os.path.isdir(shared) else own)
            with contextlib.redirect_stderr(io.StringIO()) as said, rankprof.profile(root, warmup=1):
                yield
            runs = find_runs([latest_link(root) / record_name(self.rank)]).runs
            if not runs or any(each.kind == PROFILER_ERROR for each in runs[0].records[0].incidents):
                raise RuntimeError(f"nothing was recorded: {said.getvalue().strip()}")
            self._tables = {
                name: LoadedRun(runs[0].records).table(name) for name in ("iterations", "spans", "ring_steps")
            }
            self.idle_share = _idle_share(runs[0])
            self.peak_bytes = runs[0].records[0].peak_bytes
            self.from_all(None)

    def median(self, table: str, column: str, **among: Container[object]) -> float | None:
        """From the last profile, after warm-up."""
        columns = self._tables[table]
        rows = (dict(zip(columns, values)) for values in zip(*columns.values()))
        values = [row[column] for row in rows if not row["warmup"] and all(row[key] in among[key] for key in among)]
        return None if not values or None in values else float(statistics.median(values))
