"""Reads the events of `torch.profiler`, on NVIDIA or AMD, and those of Ascend's `trace_view.json`."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any, Callable

import msgspec

from rankprof.analysis.traces import model
from rankprof.analysis.traces.categories import operation_of, short_name
from rankprof.analysis.traces.chrome_json import Arguments, ChromeFile, Event
from rankprof.analysis.traces.model import UNKNOWN, Collective, Draft, Label, ns_of, whole_number
from rankprof.analysis.traces.operands import (
    MATRIX_OPERATORS,
    ascend_inputs,
    first_input_bytes,
    operator_product,
    size_bytes,
)
from rankprof.analysis.wording import counted

_NO_ARGUMENTS = Arguments()
_COLLECTIVE_KERNEL = re.compile(r"nccl|rccl|msccl", re.IGNORECASE)
_ASCEND_KERNEL = re.compile(r"AI_?(CORE|CPU|VEC)|MIX_AI|DSA")
_CPU = 0  # the device type of a memory event


def ascend_label(name: str, op_type: str | None, core: str | None) -> Label | None:
    """None for a kernel that drives a collective, as the collective has an event of its own."""
    if name.endswith(("AicpuKernel", "AivKernel")):
        return None
    if op_type is None and name.startswith("aclnn") and "_" in name:  # level 0 has no types, but these names end in one
        op_type = name.rpartition("_")[2]
    communicates = name.lower().startswith("hcom") or core in ("HCCL", "COMMUNICATION")
    return Label(name, model.COMMUNICATION if communicates else model.COMPUTE, op_type or name, core)


def ascend_collective(name: str, count: object, dtype: object, ranks: object, group: str | None = None) -> Collective:
    """The count of a reduce-scatter or an all-to-all is not that of its input."""
    operation = operation_of(name)
    is_input = operation in ("allReduce", "allGather", "broadcast", "reduce", "send", "receive")
    return Collective(operation, group, whole_number(ranks), size_bytes(count, dtype) if is_input else None)


@functools.lru_cache(1 << 14)
def _kernel_label(name: str) -> Label:
    return Label(name, model.COMMUNICATION if _COLLECTIVE_KERNEL.search(short_name(name)) else model.COMPUTE)


class ChromeReader:
    """Ascend's tasks are only collected, as a folder usually has a better table of them."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.tasks: list[tuple[Label, int, int, Any]] = []  # each with its start, its end and its stream
        self.collectives: dict[str, Collective] = {}  # Ascend's, by name
        self._arrows: dict[int, int] = {}  # the id of the launch, by the start of an Ascend task
        self._devices: set[object] = set()
        # Kineto has renamed its categories over the years.
        self._handlers: dict[str, Callable[[Event, int, int], None]] = {
            **dict.fromkeys(("cpu_op", "Operator", "operator"), self._operator),
            **dict.fromkeys(("kernel", "Kernel"), self._kernel),
            **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset", "memcpy", "memset"), self._copy),
            **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime", "runtime", "hip_runtime"), self._launch),
            "user_annotation": self._annotation,
            "python_function": self._python_function,
            "": self._uncategorised,
        }

    def read(self, path: Path) -> None:
        file, notes, handlers = ChromeFile(path), self._draft.notes, self._handlers
        for batch in file.batches():
            for event in batch:
                try:
                    if event.ph == "X":
                        if (
                            (handler := handlers.get(event.cat or ""))
                            and event.ts is not None
                            and event.dur is not None
                        ):
                            start_ns = ns_of(event.ts)
                            handler(event, start_ns, start_ns + round(float(event.dur) * 1000))
                    elif event.cat == "async_npu":
                        self._arrow(event)
                    elif event.name == "[memory]":
                        self._memory(event.args or _NO_ARGUMENTS)
                except (ValueError, OverflowError):
                    file.damaged += 1
        if isinstance(info := file.header.get("distributedInfo"), dict):
            notes.rank, notes.world_size = whole_number(info.get("rank")), whole_number(info.get("world_size"))
        notes.base_ns = whole_number(file.header.get("baseTimeNanoseconds")) or 0
        if not file.is_whole:
            notes.is_whole = False
            notes.warnings.append(f"{path} is truncated, so its figures are only of the events before the cut")
        if file.damaged:
            notes.warnings.append(f"{path} has {counted(file.damaged, 'damaged event')}, which the figures leave out")
        if len(self._devices) > 1:
            notes.warnings.append(f"{path} has {len(self._devices)} devices, which count as busy while any one is")

    def launch_of(self, start_ns: int) -> int:
        """Ascend's files round the same moment in different ways."""
        return next((self._arrows[at] for at in (start_ns, start_ns + 1, start_ns - 1) if at in self._arrows), UNKNOWN)

    def _operator(self, event: Event, start_ns: int, end_ns: int, kind: int = model.OPERATOR) -> None:
        name, notes = event.name, self._draft.notes
        if name.startswith("aclnn"):  # Ascend's own name for the operator around it
            return
        place = self._draft.add_range(name, kind, start_ns, end_ns, (event.pid, event.tid))
        if name in MATRIX_OPERATORS:
            if (product := operator_product(name, *_inputs(event))) is not None:
                notes.called_products[place] = product
        elif name[4:5] == ":" and model.kind_of(name, kind) == model.COLLECTIVE_CALL:
            size = first_input_bytes(*_inputs(event))
            notes.called_collectives[place] = Collective(operation_of(name), size_bytes=size)

    def _annotation(self, event: Event, start_ns: int, end_ns: int) -> None:
        self._operator(event, start_ns, end_ns, model.ANNOTATION)

    def _python_function(self, event: Event, start_ns: int, end_ns: int) -> None:
        if event.name.startswith("nn.Module: "):
            self._draft.add_range(event.name, model.MODULE, start_ns, end_ns, (event.pid, event.tid))

    def _launch(self, event: Event, start_ns: int, end_ns: int) -> None:
        thread = event.pid, event.tid
        if event.args is not None and type(event.args.correlation) is int:
            self._draft.add_launch(event.args.correlation, start_ns, thread)
        if event.name.endswith(("Synchronize", "Memcpy", "MemcpyWithStream")):
            self._draft.add_range(event.name, model.SYNC, start_ns, end_ns, thread)

    def _on_device(self, label: Label, event: Event, start_ns: int, end_ns: int) -> int:
        self._devices.add(event.pid)
        launch = (event.args or _NO_ARGUMENTS).correlation
        return self._draft.add_event(label, start_ns, end_ns, event.tid, launch if type(launch) is int else UNKNOWN)

    def _copy(self, event: Event, start_ns: int, end_ns: int) -> None:
        self._on_device(Label(event.name, model.COPY), event, start_ns, end_ns)

    def _kernel(self, event: Event, start_ns: int, end_ns: int) -> None:
        place, args = self._on_device(_kernel_label(event.name), event, start_ns, end_ns), event.args
        if args is not None and isinstance(args.collective, str):
            operation, group = operation_of(args.collective), None if args.group is None else str(args.group)
            size = size_bytes(args.elements_out if operation == "receive" else args.elements_in, args.dtype)
            # The entry of a batch of sends and receives has no size.
            known = Collective(operation, group, whole_number(args.group_size), size or None)
            self._draft.notes.collectives[place] = known

    def _uncategorised(self, event: Event, start_ns: int, end_ns: int) -> None:
        args, name = event.args or _NO_ARGUMENTS, event.name
        if isinstance(args.task_type, str):
            if _ASCEND_KERNEL.search(args.task_type) and (label := ascend_label(name, None, None)):
                self.tasks.append((label, start_ns, end_ns, event.tid))
        elif name.startswith("hcom_"):
            self.tasks.append((Label(name, model.COMMUNICATION, name), start_ns, end_ns, "communication"))
            self.collectives[name] = ascend_collective(name, args.count, args.data_type, args.rank_size)
        elif name == "Free":
            first_ns, last_ns = self._draft.notes.idle_edges_ns or (start_ns, end_ns)
            self._draft.notes.idle_edges_ns = min(first_ns, start_ns), max(last_ns, end_ns)
        elif name.startswith("AscendCL@aclrtSynchronize"):
            self._draft.add_range(name, model.SYNC, start_ns, end_ns, (event.pid, event.tid))

    def _arrow(self, event: Event) -> None:
        if (launch := whole_number(event.id) or whole_number(str(event.id)[-18:])) is None or event.ts is None:
            return
        if event.ph == "s":
            self._draft.add_launch(launch, ns_of(event.ts), (event.pid, event.tid))
        else:
            self._arrows[ns_of(event.ts)] = launch

    def _memory(self, args: Arguments) -> None:
        if args.device_type not in (_CPU, None) and (allocated := whole_number(args.allocated)) is not None:
            self._draft.notes.peak_bytes = max(self._draft.notes.peak_bytes or 0, allocated)

    def add_tasks(self, kinds: tuple[int, ...] = (model.COMPUTE, model.COMMUNICATION)) -> None:
        for label, start_ns, end_ns, stream in self.tasks:
            if label.kind in kinds:
                place = self._draft.add_event(label, start_ns, end_ns, stream, self.launch_of(start_ns))
                if label.name in self.collectives:
                    self._draft.notes.collectives[place] = self.collectives[label.name]


def _inputs(event: Event) -> tuple[Any, Any]:
    args = event.args or _NO_ARGUMENTS
    dims, types = msgspec.json.decode(args.dims) or msgspec.json.decode(args.old_dims), msgspec.json.decode(args.types)
    return ascend_inputs(dims, types) if isinstance(dims, str) else (dims, types)


def read_chrome(path: Path) -> Draft:
    draft = Draft()
    reader = ChromeReader(draft)
    reader.read(path)
    reader.add_tasks()
    return draft
