"""A running rank's latest figures: for `metrics()`, and for the Prometheus file."""

from __future__ import annotations

import functools
import os
import threading
import time
from pathlib import Path

from rankprof.analysis.figures.latest import figures_of
from rankprof.analysis.tables.transfers import waiting_ns
from rankprof.exporters.files import prometheus
from rankprof.files import replace
from rankprof.hooks.core.guard import guarded, guarded_cleanup
from rankprof.hooks.session import Session
from rankprof.hooks.timing.iteration import Phase
from rankprof.schema import Iteration
from rankprof.text import say_once

PUBLISH_EVERY_S = 2.0


class LiveMetrics:
    def __init__(self, session: Session) -> None:
        self._tracker, self._recorder = session.tracker, session.recorder
        self._waiting: dict[str, tuple[int, int | None]] = {}  # by phase: an iteration's number, and its waiting
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        if (folder := self._recorder.settings.prometheus) is not None:
            self._recorder.on_open.append(functools.partial(self._start, Path(os.path.abspath(folder))))

    def _start(self, folder: Path) -> None:
        """On a thread of its own, so that trouble with either disk leaves the other file alone."""
        self._thread = threading.Thread(target=self._publish, args=(folder,), name="rankprof-metrics", daemon=True)
        self._thread.start()

    @guarded
    def metrics(self) -> dict[str, float]:
        """Those of the open iteration's phase, or else of the phase that last ended one."""
        tracker, phases = self._tracker, self._tracker.phases.by_name
        if tracker.open:
            return self._figures(tracker.open[-1].phase)
        ended = [(Iteration._make(each.latest).at_ns, name) for name, each in phases.items() if each.latest]
        return self._figures(phases[max(ended)[1]]) if ended else {}

    def _figures(self, phase: Phase) -> dict[str, float]:
        latest, detail = phase.latest, phase.latest_detail
        if latest is None:
            return {}
        number, waited_ns = self._waiting.get(phase.name, (-1, None))
        if detail is not None and detail.number != number:
            waited_ns = waiting_ns(detail)
            self._waiting[phase.name] = detail.number, waited_ns
        figures = figures_of(Iteration._make(latest), waited_ns, phase.loads_data)
        return {name: each for name, each in figures.items() if not (phase.calls_overlap and name.endswith("_per_s"))}

    @guarded_cleanup
    def _publish(self, folder: Path) -> None:
        header, ended = self._recorder.header, False
        assert header is not None
        while not ended:
            ended = self._ended.wait(PUBLISH_EVERY_S)
            phases = {phase.name: self._figures(phase) for phase in list(self._tracker.phases.by_name.values())}
            text = prometheus.render({"run": header.run_id, "rank": str(header.rank)}, phases, time.time(), ended)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                replace(folder / f"rankprof-{header.rank:05d}.prom", [text.encode()])
            except (OSError, ValueError) as error:
                say_once(f"cannot write metrics in {folder}: {getattr(error, 'strerror', error)}. The job goes on")

    def close(self) -> None:
        self._ended.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join(0.2)
