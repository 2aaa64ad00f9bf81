"""Samples the host's load and memory and the device's condition, slowly. NVML can block, so they have own threads."""

from __future__ import annotations

import contextlib
import functools
import threading

import psutil

from rankprof.hooks.core.guard import guarded_cleanup
from rankprof.hooks.core.patches import Patches
from rankprof.hooks.devices.nvml import Nvml
from rankprof.hooks.monitors.host_memory import HostMemoryReader
from rankprof.hooks.record.recorder import Recorder
from rankprof.schema import Health

_FIRST_S, EVERY_S = 0.5, 10.0


def watch_health(recorder: Recorder, patches: Patches) -> None:
    ended = threading.Event()
    uuids: list[str | None] = []

    def start() -> None:
        for target, args in ((_sample, (recorder, uuids, ended)), (_follow_memory, (recorder, ended))):
            thread = threading.Thread(target=target, args=args, name="rankprof-health", daemon=True)
            thread.start()
            patches.on_undo(functools.partial(thread.join, 0.1))
        patches.on_undo(ended.set)

    recorder.on_device.append(lambda: uuids.append(recorder.device.uuid()))
    recorder.on_open.append(start)


@guarded_cleanup
def _sample(recorder: Recorder, uuids: list[str | None], ended: threading.Event) -> None:
    nvml, wait_s = None, _FIRST_S
    before = _cpu_seconds()
    while not ended.wait(wait_s) and recorder.writer is not None:
        wait_s = min(2 * wait_s, EVERY_S)
        if uuids and (uuid := uuids.pop()) is not None:
            with contextlib.suppress(OSError):
                nvml = Nvml(uuid)
        health, now = Health(recorder.now_ns()), _cpu_seconds()
        if before is not None and now is not None and now[1] > before[1]:
            health = health._replace(host_cpu_percent=round(100 * (now[0] - before[0]) / (now[1] - before[1])))
        before = now
        with contextlib.suppress(OSError):
            health = health._replace(host_memory_percent=psutil.virtual_memory().percent)
        recorder.writer.write_from_another_thread(health if nvml is None else nvml.read(health))


@guarded_cleanup
def _follow_memory(recorder: Recorder, ended: threading.Event) -> None:
    reader = HostMemoryReader(recorder.now_ns())
    while not ended.wait(reader.wait_s) and recorder.writer is not None:
        with contextlib.suppress(psutil.Error, OSError):
            recorder.writer.write_from_another_thread(reader.read(recorder.now_ns()))


def _cpu_seconds() -> tuple[float, float] | None:
    """Busy, and in all. `psutil.cpu_percent` keeps state, which older versions share with the job's own calls."""
    try:
        times = psutil.cpu_times()._asdict()
    except OSError:
        return None
    total = sum(seconds for name, seconds in times.items() if not name.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0), total
