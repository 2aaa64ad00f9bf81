"""One profile in one process: it puts the hooks together, and takes them apart again."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from rankprof.hooks.iterations.captures import Captures
from rankprof.hooks.cruise import Cruise
from rankprof.hooks.iterations.detection import Detection
from rankprof.hooks.monitors.exits import Exits, status_after
from rankprof.hooks.express import Express
from rankprof.hooks.frameworks.job import Job
from rankprof.hooks.core.guard import guard, guarded, guarded_cleanup
from rankprof.hooks.monitors.health import watch_health
from rankprof.hooks.monitors.heartbeat import HeartbeatMonitor
from rankprof.hooks.record.identity import find_rank_info, trains_under_the_variable
from rankprof.hooks.frameworks.layout import Layout
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.training.modules import Modules
from rankprof.hooks.iterations.parts import Parts
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.training.recompute import Recomputation
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.rings.marked import Rings
from rankprof.hooks.iterations.spans import Spans
from rankprof.hooks.training.training_hooks import TrainingHooks
from rankprof.hooks.timing.threads import Threads
from rankprof.hooks.core.upstream import FUNCTIONAL, TRANSFERS, has
from rankprof.schema import EXCEPTION, FINISHED, OUT_OF_MEMORY, PROFILER_ERROR, End, Heartbeat
from rankprof.settings import Settings

# How long the end of a profile waits for a device that finishes nothing, beyond two iterations' time.
_PATIENCE_S = 1.5
_PATIENCE_AFTER_ERROR_S = 0.2
_DISK_PATIENCE_S = 1.5


class Closed(NamedTuple):
    folder: Path
    rank: int
    world_size: int
    status: str


class Session:
    def __init__(self, settings: Settings, span: type, patches: Patches) -> None:
        self._patches = patches
        self.recorder = Recorder(settings, patches, self._heartbeat)
        self.captures = Captures(self.recorder, patches)
        self.tracker = IterationTracker(self.recorder, Threads(), self.captures)
        watch_health(self.recorder, patches)
        self.express = Express(self.tracker)
        spans = Spans(self.tracker)
        spans.take_over(span, patches)
        self.parts = Parts(self.tracker, patches)
        detection = Detection(self.tracker)
        cruise = self._cruise = Cruise(self.tracker, detection)
        self.modules = Modules(self.tracker, spans, self.parts, detection, cruise, patches)
        hooks = TrainingHooks(self.tracker, self.parts, detection, cruise, patches)
        recomputation = Recomputation(self.tracker, spans, self.parts, patches)
        self._layout = Layout(
            self.tracker, Job(hooks, recomputation, self.tracker.models, patches, self.tracker.framework_tokens)
        )
        self.modules.on_new_model = self._layout.attach
        self.tracker.after_iteration = self._layout.iteration_ended
        # A framework's first step must be wrapped before it is called, and its answers asked for before it is gone.
        self.recorder.on_open += self._layout.attach, self._layout.describe
        self.rings = Rings(self.tracker)
        self._heartbeats = HeartbeatMonitor(self.tracker)
        self.exits = Exits(self.tracker, patches)
        if dist.is_available() and has(TRANSFERS):
            self._follow_transfers(hooks, settings.ring)

    def _follow_transfers(self, hooks: TrainingHooks, find_rings: bool) -> None:
        # These need a PyTorch that was built with its distributed package.
        from rankprof.hooks.comms.ddp import Ddp
        from rankprof.hooks.comms.dispatcher import Dispatcher
        from rankprof.hooks.comms.functional import Functional
        from rankprof.hooks.comms.transfers import Transfers
        from rankprof.hooks.comms.wrappers import wrap_comms
        from rankprof.hooks.rings.finder import AttentionFinder

        transfers = Transfers(self.tracker)
        self._heartbeats.issued = transfers.groups.issued
        self._patches.on_undo(transfers.helpers.stop)
        wrap_comms(transfers, self._patches)
        self.recorder.on_device.append(lambda: wrap_comms(transfers, self._patches))
        dispatcher = Dispatcher(self._patches)
        reductions = Ddp(transfers, dispatcher, self._cruise, self._patches).reductions
        hooks.before_backward, hooks.after_backward = reductions.backward_begins, reductions.backward_ends
        if has(FUNCTIONAL):
            Functional(transfers, dispatcher, self._patches)
        if find_rings:
            finder = AttentionFinder(self.tracker, self._patches)
            self._layout.on_import.append(finder.attach)
            transfers.outside_a_pass = finder.saw_communication

    def join_ranks_that_train(self) -> None:
        """A rank that only runs a teacher or a reward model needs a record too, or the run would lack a rank."""
        calls = itertools.count(1)

        def on_forward() -> None:
            count = next(calls)
            if count & (count - 1) == 0 and get_worker_info() is None and trains_under_the_variable(announce=False):
                self.tracker.open_record()

        def announce() -> None:
            trains_under_the_variable(announce=True)

        self.modules.before_any_record = on_forward
        self.recorder.on_open.append(announce)

    @guarded_cleanup
    def _heartbeat(self) -> Heartbeat | None:
        return None if guard.disabled else self._heartbeats.beat()

    def failed(self, cause: str) -> None:
        self.recorder.incident(PROFILER_ERROR, f"recording stopped early, after {cause}")
        self.tracker.quick_thread = None
        self._cruise.stop()
        self.tracker.leave_barrier()

    @property
    def idle(self) -> bool:
        """It has no record and no iteration, so a forked child can take it as its own."""
        return self.recorder.writer is None and not self.tracker.open

    @property
    def ran_a_model(self) -> bool:
        return self.tracker.models.any_called and get_worker_info() is None and find_rank_info().rank == 0

    def disown(self) -> None:
        """For a forked child, in which every hook must only pass calls through."""
        guard.disabled = True
        self.tracker.closed, self.tracker.quick_thread = True, None
        self._cruise.stop()
        self.recorder.sigterm.stop()
        self.captures.disown()

    def close(self, error: BaseException | None, keep_empty: bool) -> Closed | None:
        """Returns None if this rank has no whole record on disk."""
        status = status_after(error)
        try:
            if error is not None:
                self.tracker.saw_error(error)
            self.tracker.close(_PATIENCE_S if status == FINISHED else _PATIENCE_AFTER_ERROR_S, status != FINISHED)
            self.recorder.drop_events()
            self.captures.stop()
            if self.recorder.header is not None or keep_empty or status == OUT_OF_MEMORY:
                self._write_end(status, error)
        finally:
            self._patches.undo()
            self.recorder.sigterm.stop()
            guard.on_failure = None
            writer, header = self.recorder.writer, self.recorder.header
            written = writer is not None and writer.close(_DISK_PATIENCE_S)
        if not written or writer is None or writer.folder is None or header is None:
            return None
        return Closed(writer.folder, header.rank, header.world_size, status)

    def _write_end(self, status: str, error: BaseException | None) -> None:
        recorder = self.recorder
        if recorder.header is None:
            recorder.open()
        peak_bytes = self._final_peak()
        if (position := self._heartbeats.last_beat(None if status == FINISHED else error)) is not None:
            recorder.write(position)
        if status != FINISHED:
            recorder.incident(EXCEPTION, f"{type(error).__name__}: {error}")
        if self.tracker.outside:
            recorder.set_fact("outside_iterations", self.tracker.outside)
        recorder.write(End(recorder.now_ns(), status, peak_bytes))

    @guarded
    def _final_peak(self) -> int | None:
        recorder = self.recorder
        recorder.find_device()
        self._layout.describe()
        reading = recorder.memory.read(recorder.device, fresh=True)
        self.tracker.peaks.close(reading)
        if recorder.memory.is_hidden(recorder.memory.highest or recorder.device):
            recorder.note_unmeasured("an earlier profile in the same process had a higher peak; run one process per config")
        return reading.peak_bytes


@guarded_cleanup
def open_session(settings: Settings, span: type, automatic: bool) -> Session | None:
    """Returns None, after a warning, if it fails."""
    guard.reset()
    has.cache_clear()
    patches, session = Patches(), None
    try:
        session = Session(settings, span, patches)
    finally:
        if session is None:
            patches.undo()
    guard.on_failure = session.failed
    if automatic:
        session.join_ranks_that_train()
    else:
        session.recorder.start_writer().await_check()
    return session
