"""The vendors' profilers, behind one small interface."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.devices.base import Device
from rankprof.schema import PYTHON_STACKS, SHAPES

_NSIGHT_VARIABLES = ("NSYS_PROFILING_SESSION_ID", "CUDA_INJECTION64_PATH")


class VendorProfiler:
    """Nsight, which the job runs under. It keeps its own file."""

    name = "Nsight"
    hides_annotations = False  # its trace does not tell them from operators

    def __init__(self, device: Device) -> None:
        self._device = device
        self._profiler: Any = None
        self.path: Path | None = None

    def start(self, stem: Path, extras: Collection[str]) -> None:
        self._device.vendor_profiler(True)

    def stop(self) -> None:
        self._device.synchronize()  # or the last iteration's kernels would be missed
        self._device.vendor_profiler(False)


class Kineto(VendorProfiler):
    name = "torch.profiler"

    def start(self, stem: Path, extras: Collection[str]) -> None:
        stem.parent.mkdir(exist_ok=True)
        self.path = stem.with_suffix(".json")
        activities = [torch.profiler.ProfilerActivity.CPU]
        activities += [torch.profiler.ProfilerActivity.CUDA] * self._device.asynchronous
        self._profiler = torch.profiler.profile(activities=activities, **_options(extras))
        with warnings.catch_warnings():  # the job's filters could turn its advice into an error
            warnings.simplefilter("ignore")
            self._profiler.start()

    def stop(self) -> None:
        self._profiler.stop()
        self._profiler.export_chrome_trace(str(self.path))
        _check_written(self.path)


class AscendProfiler(VendorProfiler):
    name = "torch_npu.profiler"
    hides_annotations = True

    def start(self, stem: Path, extras: Collection[str]) -> None:
        stem.mkdir(parents=True, exist_ok=True)
        self.path, api = stem, loaded("torch_npu.profiler")
        # One object holds the folder for every profiler in the process, and the job may have set it for a later one.
        paths = loaded("torch_npu.profiler._profiler_path_creator").ProfPathCreator()
        self._restore_paths = functools.partial(vars(paths).update, dict(vars(paths)))
        # Our ranges are left out unless this is on. Older versions have another name for it.
        switch = "mstx" if "mstx" in inspect.signature(api._ExperimentalConfig).parameters else "msprof_tx"
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._restore_paths)
            self._profiler = api.profile(
                # Its analysis starts processes and takes minutes, so that is left for later.
                on_trace_ready=api.tensorboard_trace_handler(str(stem), analyse_flag=False),
                # Level 0 has no operator types, no shapes of kernels, and no figures on communication.
                experimental_config=api._ExperimentalConfig(profiler_level=api.ProfilerLevel.Level1, **{switch: True}),
                **_options(extras),
            )
            self._profiler.start()
            on_failure.pop_all()

    def stop(self) -> None:
        try:
            self._profiler.stop()
        finally:
            self._restore_paths()
        _check_written(self.path)


def _options(extras: Collection[str]) -> dict[str, Any]:
    return {"record_shapes": SHAPES in extras, "with_stack": PYTHON_STACKS in extras}


def _check_written(path: Path | None) -> None:
    """Both profilers only log their failures. Ascend's writes its settings, as JSON, even if it never started."""
    if path is None or not (
        path.is_file() or any(each.is_file() and each.suffix != ".json" for each in path.rglob("*"))
    ):
        raise OSError("the profiler wrote nothing")


def vendor_profiler_for(device: Device) -> VendorProfiler:
    if device.label.startswith("cuda") and any(os.environ.get(name) for name in _NSIGHT_VARIABLES):
        return VendorProfiler(device)
    return AscendProfiler(device) if device.label.startswith("npu") else Kineto(device)


def job_is_profiling() -> bool:
    """A profiler that is only warming up sets no flag, so the job's objects are searched for one."""
    if torch._C._autograd._profiler_enabled():
        return True
    kineto, ascend = torch.autograd.profiler.profile, loaded("torch_npu.profiler", "profile")
    for each in gc.get_objects():
        if type(each) is kineto and getattr(each, "entered", False) and each.kineto_results is None:
            return True
        if type(each) is ascend and not each.stopped and each.prof_if.prof_path:
            return True
    return False


def starts_of_other_profilers() -> Iterator[tuple[Any, str]]:
    yield torch.autograd.profiler.profile, "_prepare_trace"
    yield loaded("torch.profiler.profiler", "_KinetoProfile"), "prepare_trace"
    for name in ("emit_nvtx", "emit_itt"):
        yield loaded("torch.autograd.profiler", name), "__enter__"
    yield loaded("torch.autograd.profiler_legacy", "profile"), "__enter__"
    yield loaded("torch_npu.profiler", "profile"), "__init__"
    yield loaded("torch_npu.profiler"), "tensorboard_trace_handler"
    yield loaded("torch_npu.profiler.profiler_interface", "_ProfInterface"), "init_trace"
