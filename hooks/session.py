"""One profile in one process: it puts the hooks together, and takes them apart again."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from rankprof.hooks.comms.thread_state import CommThread
from rankprof.hooks.core.guard import guard, guarded, guarded_cleanup
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.upstream import FUNCTIONAL, TRANSFERS, has, loaded
from rankprof.hooks.flops.counter import FlopCounter
from rankprof.hooks.frameworks.device_mesh import unsplit_layer
from rankprof.hooks.frameworks.job import Job
from rankprof.hooks.frameworks.layout import Layout
from rankprof.hooks.iterations.context import Context
from rankprof.hooks.monitors.exits import Exits, status_after
from rankprof.hooks.monitors.health import watch_health
from rankprof.hooks.monitors.heartbeat import HeartbeatMonitor
from rankprof.hooks.monitors.memory_lines import MemoryLines
from rankprof.hooks.monitors.setup_facts import SetupFacts
from rankprof.hooks.monitors.startup import StartupWatcher
from rankprof.hooks.monitors.steal import StealMonitor
from rankprof.hooks.record.identity import find_rank_info, trains_under_the_variable
from rankprof.hooks.record.recorder import Recorder
from rankprof.hooks.rings.marked import RingMarkers
from rankprof.hooks.stacks.read_counter import ReadCounter
from rankprof.hooks.stacks.sampler import StackSampler
from rankprof.hooks.timing.iteration import OpenIteration
from rankprof.hooks.training.compilations import Compilations
from rankprof.hooks.training.modules import Modules
from rankprof.hooks.training.resuming import Resuming
from rankprof.schema import FINISHED, OUT_OF_MEMORY, PROFILER_ERROR, End, Heartbeat, Incident
from rankprof.settings import Settings

# How long the end of a profile waits for a device that finishes nothing, beyond two iterations' time.
_PATIENCE_S = 1.5
_PATIENCE_AFTER_ERROR_S = 0.2
_DISK_PATIENCE_S = 1.5
_HIDDEN_BY_PROFILE = "an earlier profile in the same process had a higher peak; run one process per config"
_HIDDEN_BY_CAPTURE = "on the CPU, a capture that begins before iteration 2 hides the job's own peak memory"


class Closed(NamedTuple):
    folder: Path
    rank: int
    world_size: int
    status: str


class Session(Context):
    def __init__(self, settings: Settings, span: type, patches: Patches) -> None:
        super().__init__(Recorder(settings, patches, self._heartbeat), patches)
        watch_health(self.recorder, patches)
        self._steal = StealMonitor(self.recorder)
        self.spans.take_over(span, patches)
        flops = FlopCounter(self)
        self.modules, job, thread = Modules(self, flops), Job(self), CommThread()
        flops.recomputes_in_compiled_code = job.recomputation.may_be_compiled
        flops.unsplit_layer = lambda: unsplit_layer(job)
        job.hooks.on_graph, job.hooks.on_backward = flops.saw_replay, flops.saw_backward
        self._layout = Layout(self.tracker, job)
        self.modules.on_new_model = self._layout.attach
        self.rings = RingMarkers(self.tracker, thread)
        self._heartbeats = HeartbeatMonitor(self.tracker, self.errors, self.detection.batches)
        self._startup = StartupWatcher(self.tracker, patches)
        self._sampler = StackSampler(self)
        ReadCounter(self.tracker, patches)
        MemoryLines(self)
        self._resuming = Resuming(self)
        self._layout.on_import += (
            Compilations(self.tracker, patches, flops.saw_compilation).attach,
            self._resuming.attach,
            self.modules.calls.attach,
        )
        self._layout.on_describe += SetupFacts(self.tracker, job.hooks, patches).describe, self._note_busy_threads
        self._layout.on_describe.append(lambda: self.detection.inference.fetches.describe())
        self.exits = Exits(self.tracker, patches)
        self._last_peak_bytes: int | None = None
        self.tracker.on_end.append(self._note_peak)
        if dist.is_available() and has(TRANSFERS):
            self._follow_transfers(job, thread)

    def _note_peak(self, iteration: OpenIteration) -> None:
        self._last_peak_bytes = iteration.memory.peak_bytes

    def _note_busy_threads(self) -> None:
        self.recorder.set_fact("busy_threads", self._sampler.switch_interval.busy_threads or None)

    def _follow_transfers(self, job: Job, thread: CommThread) -> None:
        # These need a PyTorch that was built with its distributed package.
        from rankprof.hooks.comms.ddp import Ddp
        from rankprof.hooks.comms.dispatcher import Dispatcher
        from rankprof.hooks.comms.functional import Functional
        from rankprof.hooks.comms.transfers import Transfers
        from rankprof.hooks.comms.wrappers import DetailWrappers, wrap_comms
        from rankprof.hooks.rings.finder import AttentionFinder

        transfers = Transfers(self.tracker, thread)
        self.parts.unsampled_issue_ns = lambda: transfers.unsampled_issue_ns
        self._heartbeats.issued = self._startup.issued = transfers.groups.issued
        transfers.running_module = self.modules.running_name
        self.patches.on_undo(transfers.helpers.stop)
        wrap_comms(transfers, self.patches)
        self.recorder.on_device.append(lambda: wrap_comms(transfers, self.patches))
        DetailWrappers(transfers, self.patches)
        dispatcher = Dispatcher(self.patches)
        reductions = Ddp(transfers, dispatcher, self.patches).reductions
        job.hooks.before_backward, job.hooks.after_backward = reductions.backward_begins, reductions.backward_ends
        if has(FUNCTIONAL):
            Functional(transfers, dispatcher, self.patches)
        if self.recorder.settings.ring:
            finder = AttentionFinder(self.tracker, thread, self.patches)
            self._layout.on_import.append(finder.attach)
            transfers.outside_a_pass = finder.saw_communication

    def start_with_the_process(self) -> None:
        """A rank that only runs a teacher or a reward model needs a record too, or the run would lack a rank."""
        calls, inference = itertools.count(1), self.detection.inference
        inference.sees_optimizers = not Recorder.opened_in_process
        if inference.sees_optimizers:
            self._resuming.begins_with_the_process()
        launches = guarded(lambda *args, **kwargs: inference.stop())
        self.patches.wrap(loaded("torch.multiprocessing", "ProcessContext"), "__init__", wrap_call(launches))

        def on_forward() -> None:
            count = next(calls)
            if count & (count - 1) == 0 and get_worker_info() is None and trains_under_the_variable(announce=False):
                if inference.may_train:
                    inference.stop()
                self.recorder.open()

        def announce() -> None:
            if not inference.enabled:
                trains_under_the_variable(announce=True)

        self.modules.before_any_record = on_forward
        self.recorder.on_open.append(announce)

    @guarded_cleanup
    def _heartbeat(self) -> Heartbeat | None:
        if guard.disabled:
            return None
        if (steal := self._steal.read()) is not None and self.recorder.writer is not None:
            self.recorder.writer.write_from_another_thread(steal)
        return self._heartbeats.beat()

    def failed(self, cause: str) -> None:
        self.recorder.incident(PROFILER_ERROR, f"recording stopped early, after {cause}")
        self.tracker.stop()
        self.tracker.barrier.leave()

    @property
    def idle(self) -> bool:
        """It has no record and no iteration, so a forked child can take it as its own."""
        return self.recorder.writer is None and not self.tracker.open

    @property
    def ran_a_model(self) -> bool:
        return self.models.any_called and get_worker_info() is None and find_rank_info().rank == 0

    def start_again_in_child(self) -> None:
        """For a forked child of an idle session. Its parent's calls are not its own, and it has none of our threads."""
        self.detection.inference.start_again()
        self._sampler.forget_thread()

    def disown(self) -> None:
        """For a forked child, in which every hook must only pass calls through."""
        guard.disabled = True
        self.tracker.stop()
        self.recorder.sigterm.stop()
        self.captures.disown()
        self._sampler.switch_interval.restore()

    def close(self, error: BaseException | None, keep_empty: bool, superseded: bool = False) -> Closed | None:
        """Returns None if this rank has no whole record on disk. A `superseded` run is followed at once by another."""
        status = status_after(error)
        try:
            self._sampler.stop()
            if error is not None:
                self.errors.saw(error)
            self._end_iterations(status)
            self.recorder.drop_events()
            self.captures.stop()
            incidents = [] if status == FINISHED else self.exits.incidents(error, self.recorder.now_ns())
            has_iterations = self.recorder.header is not None or self.detection.inference.has_calls_to_record
            if has_iterations or keep_empty or status == OUT_OF_MEMORY:
                self._write_end(status, error, incidents, superseded)
            self._startup.close(status, error, incidents)
        finally:
            self.patches.undo()
            guard.on_failure = None
            writer, header = self.recorder.writer, self.recorder.header
            written = writer is not None and writer.close(_DISK_PATIENCE_S)
            self.recorder.sigterm.stop()  # only now, since a launcher sends SIGTERM just as a failed rank's peers close
        if not written or writer is None or writer.folder is None or header is None:
            return None
        return Closed(writer.folder, header.rank, header.world_size, status)

    @guarded
    def _end_iterations(self, status: str) -> None:
        self.tracker.barrier.leave()
        self.detection.end_at_boundary()
        if self.detection.never_updated:
            self.recorder.set_fact("never_updated", True)
        self.tracker.close(_PATIENCE_S if status == FINISHED else _PATIENCE_AFTER_ERROR_S, status != FINISHED)

    def _write_end(self, status: str, error: BaseException | None, incidents: list[Incident], superseded: bool) -> None:
        recorder = self.recorder
        recorder.open()
        peak_bytes = self._final_peak(superseded)
        if (position := self._heartbeats.last_beat(None if status == FINISHED else error)) is not None:
            recorder.write(position)
        if (steal := self._steal.read()) is not None:
            recorder.write(steal)
        for incident in incidents:
            recorder.write(incident)
        if recorder.outside_iterations:
            recorder.set_fact("outside_iterations", recorder.outside_iterations)
        recorder.write(End(recorder.now_ns(), status, peak_bytes))

    @guarded
    def _final_peak(self, superseded: bool) -> int | None:
        recorder = self.recorder
        if superseded:  # the next run's model exists already, and is no part of this run
            self.peaks.close(None)
            return self._last_peak_bytes
        recorder.find_device()
        recorder.memory.read(recorder.device)  # the description has each device's peak
        self._layout.describe()
        reading = recorder.memory.read(recorder.device, fresh=True)
        self.peaks.close(reading)
        if recorder.memory.is_hidden(recorder.memory.highest or recorder.device):
            recorder.note_unmeasured(_HIDDEN_BY_CAPTURE if recorder.memory.is_lost_to_capture else _HIDDEN_BY_PROFILE)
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
        session.start_with_the_process()
    else:
        session.recorder.start_writer().await_check()
    return session
