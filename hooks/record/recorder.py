"""A rank's record as the hooks see it: the device it is about, and where its lines go."""

from __future__ import annotations

import os
import platform
import socket
import sys
import time
from pathlib import Path
from typing import Any, Callable

from rankprof.hooks.core.patches import Patches
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.devices import accelerator_family, accelerator_in_use
from rankprof.hooks.devices.base import Device
from rankprof.hooks.devices.choice import Choice
from rankprof.hooks.devices.cpu import Cpu
from rankprof.hooks.devices.memory import PeakMemory
from rankprof.hooks.record.identity import RankInfo, agree_on_run_id, boot_id, distributed, find_rank_info
from rankprof.hooks.record.record_file import Digest, MakeDigest
from rankprof.hooks.record.role import find_role, process_age_ns
from rankprof.hooks.record.sigterm import SigtermNote
from rankprof.hooks.record.writer import Writer
from rankprof.redaction import error_text
from rankprof.schema import Fact, Header, Incident, Line, pid_namespace
from rankprof.settings import Settings
from rankprof.version import VERSION

_SEVERAL_DEVICES = "the model spans devices, whose events cannot be compared, so only whole iterations are timed"


def _script() -> str | None:
    """Its arguments are left out, since they may hold secrets."""
    name = loaded("__main__", "__spec__", "name") or os.path.basename(loaded("__main__", "__file__") or "")
    return str(name).removesuffix(".__main__") or None


class Recorder:
    """Rank and device are settled at the first iteration: a profile may start before the job has either."""

    opened_in_process = False

    def __init__(self, settings: Settings, patches: Patches, heartbeat: Callable[[], Line | None]) -> None:
        self.settings = settings
        self.sequel = 0  # how many runs the profile has had before this one
        self.device: Device = Cpu()
        self._chosen: Choice | None = None
        self._left: list[Device] = []  # devices that were timed earlier, and may still have events out
        self.memory = PeakMemory(patches)
        self.on_device: list[Callable[[], None]] = [self.memory.follow_resets]
        self.on_open: list[Callable[[], None]] = []
        self.periodic: list[Callable[[Path], None]] = []  # run on the writer's thread, and given the run's folder
        self.make_digest: MakeDigest = lambda folder, header: None
        self.header: Header | None = None
        self.writer: Writer | None = None
        self.unopened: list[Line] | None = None  # if it is a list, lines wait in it until the record opens
        self.sigterm = SigtermNote()
        self.origin_ns, self._wall_ns = time.perf_counter_ns(), time.time_ns()
        self.root = Path(os.path.abspath(settings.dir))  # the job may change directory
        self._heartbeat = heartbeat
        self._facts: dict[str, Any] = {"config": settings.config, "meta": dict(settings.meta)}
        self._limits: list[str] = []
        self.rank_info = find_rank_info()
        self.outside_iterations = 0  # spans and ring passes that were in no iteration
        if Recorder.opened_in_process:
            self.memory.follow_earlier_profile()

    def now_ns(self) -> int:
        return time.perf_counter_ns() - self.origin_ns

    def start_writer(self) -> Writer:
        if self.writer is None:
            self.writer = Writer(self.root, self._heartbeat, self.periodic, self.sigterm.kept_beside, self._digest)
        return self.writer

    def _digest(self, folder: Path, header: Header) -> Digest | None:
        return self.make_digest(folder, header)

    def find_device(self) -> None:
        """Until the job uses an accelerator, its device is the CPU."""
        if self._chosen is None and not self.device.asynchronous and (accelerator := accelerator_in_use()) is not None:
            self._move_to(accelerator)

    def follow(self, choice: Choice | None) -> None:
        """Corrects the first guess at the device, once the job's models show where they are."""
        family = accelerator_family()
        if choice is None or choice == self._chosen or family is None:
            return
        self._chosen = choice
        if choice.timed != self.device.indices:
            timed = [family(index) for index in choice.timed]
            if len(timed) > 1:
                timed[0].companions = timed[1:]
                self.note_unmeasured(_SEVERAL_DEVICES)
            self._move_to(timed[0] if timed else Cpu())
        self.memory.others = [family(index) for index in choice.holding if index != choice.timed[0]]

    def _move_to(self, device: Device) -> None:
        self._left.append(self.device)
        self.device = device
        for action in self.on_device:
            action()
        self.set_fact("device", device.label)
        self.set_fact("hardware", device.hardware())

    def drop_events(self) -> None:
        for device in (*self._left, self.device):
            device.drop_events()

    def find_rank(self) -> None:
        """The record may open at the profile's end, when the process group is gone."""
        if distributed() or self.rank_info.store is None:
            self.rank_info = find_rank_info()

    def open(self) -> None:
        """Writes the header, unless that has been done."""
        if self.header is not None:
            return
        is_first, Recorder.opened_in_process = not Recorder.opened_in_process, True
        self.find_device()
        self.find_rank()
        role = find_role()
        run_id = agree_on_run_id(self.rank_info, self.settings.config, self.sequel, role.ray_job and role.name)
        header = self.new_header(run_id, self.rank_info)
        self.sigterm.start()
        writer = self.start_writer()
        writer.write(header)
        for key, value in self._facts.items():
            writer.write(Fact(key, value))
        self.header = header
        self.set_fact("hardware", self.device.hardware())
        self.set_fact("clock", {"id": boot_id(), "origin_ns": self.origin_ns})
        self.set_fact("pid_namespace", pid_namespace())
        self.set_fact("role", role.name)
        self.set_fact("ray_job", role.ray_job)
        if is_first:
            self.set_fact("process_start_ns", self.process_start_ns())
        for line in self.unopened or ():
            writer.write(line)
        self.unopened = None
        for action in self.on_open:
            action()
        writer.wake()  # so that a rank which is killed at once leaves a record

    def process_start_ns(self) -> int | None:
        return None if (age_ns := process_age_ns()) is None else min(0, self.now_ns() - age_ns)

    def new_header(self, run_id: str, rank_info: RankInfo) -> Header:
        modules: dict[str, Any] = {name: sys.modules.get(name) for name in ("torch", "torch_npu")}
        versions = {name: str(module.__version__) for name, module in modules.items() if hasattr(module, "__version__")}
        return Header(
            run_id=run_id,
            rank=rank_info.rank,
            world_size=rank_info.world_size,
            host=socket.gethostname(),
            pid=os.getpid(),
            device=self.device.label,
            versions={"rankprof": VERSION, "python": platform.python_version(), **versions},
            settings={key: value for key, value in self.settings._asdict().items() if key not in ("config", "meta")},
            wall_ns=self._wall_ns,
            script=_script(),
        )

    def write(self, line: Line) -> None:
        if self.header is not None and self.writer is not None:
            self.writer.write(line)
        elif self.unopened is not None and type(line) is not Fact:
            self.unopened.append(line)

    def flush(self) -> bool:
        return self.header is not None and self.writer is not None and self.writer.flush()

    def set_fact(self, key: str, value: Any) -> None:
        """Records a fact, if it is new."""
        if self._facts.get(key) != value:
            self._facts[key] = value
            self.write(Fact(key, value))

    def note_unmeasured(self, reason: str) -> None:
        """Records why something is not measured."""
        if reason not in self._limits:
            self._limits.append(reason)
            self.set_fact("limits", list(self._limits))

    def incident(self, kind: str, message: str) -> None:
        self.write(Incident(self.now_ns(), kind, error_text(message)))
