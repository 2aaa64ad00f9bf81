"""Notes which checkpoint a job goes on from, as it starts or when it rolls back.

The time of a file tells that, unless the file was copied or is read in some other way. The optimizer's own count of
its updates tells it however the state travelled, but not every optimizer keeps one on the host.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
from typing import Any

import torch

from rankprof.hooks.core.guard import guarded
from rankprof.hooks.core.patches import wrap_call
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.context import Context
from rankprof.schema import MAX_ROLLBACKS

_MOST_FILES = 16
_MOST_CHANGES = 256  # of a count that does not go up by one in each iteration


def _updates(optimizer: Any) -> int | None:
    state = next(iter(optimizer.state.values()), None)
    count = state.get("step", optimizer.param_groups[0].get("step")) if isinstance(state, dict) else None
    is_on_host = type(count) is torch.Tensor and count.is_cpu and count.numel() == 1
    return int(count) if is_on_host or type(count) is int else None  # type: ignore[arg-type]


def _written_ns(file: object) -> int | None:
    if isinstance(file, (str, os.PathLike, io.BufferedReader)):
        with contextlib.suppress(OSError, ValueError):
            return os.stat(file.fileno() if isinstance(file, io.BufferedReader) else file).st_mtime_ns
    return None


class Resuming:
    def __init__(self, context: Context) -> None:
        self._recorder, self._tracker, self._patches = context.recorder, context.tracker, context.patches
        self._optimizers = context.optimizers
        self._files_ns: dict[str, list[int]] = {}  # by fact: when the files that the job began with were written
        self._latest_load: tuple[int, int] | None = None  # its iteration, and when its file was written
        self._rollbacks: list[tuple[int, int]] = []
        self._earlier_updates: set[int | None] = set()
        self._patches.wrap(torch, "load", wrap_call(self._loads))
        self._patches.wrap(torch.UntypedStorage, "from_file", wrap_call(self._maps))
        self._patches.wrap(torch.optim.Optimizer, "state_dict", wrap_call(self._gives_its_state))
        restores = wrap_call(lambda optimizer, *args, **kwargs: optimizer, self._restored)
        self._patches.wrap(torch.optim.Optimizer, "load_state_dict", restores)

    def begins_with_the_process(self) -> None:
        self._recorder.set_fact("saw_all_loads", True)
        self._recorder.on_open.append(self._look_for_a_parent)

    def _look_for_a_parent(self) -> None:
        """A parent may load the checkpoint, and pass it to the ranks that it spawns."""
        if multiprocessing.parent_process() is not None:
            self._recorder.set_fact("saw_all_loads", False)

    def attach(self) -> None:
        """Call this again when the job has imported more."""
        reader = loaded("torch.distributed.checkpoint", "FileSystemReader")
        self._patches.wrap(reader, "read_metadata", wrap_call(self._reads_metadata))

    @guarded
    def _reads_metadata(self, reader: Any, *args: Any, **kwargs: Any) -> None:
        self._loads(f"{getattr(reader, 'path', '')}/.metadata")

    @guarded
    def _loads(self, f: Any = None, *args: Any, **kwargs: Any) -> None:
        """A job may step its optimizer before it loads, to give it a state. So we go by iterations."""
        number, written_ns = self._tracker.training_number, _written_ns(f)
        if written_ns is not None:
            self._latest_load = number, written_ns
        if number < 1 and written_ns is not None:
            self._add_file("loaded_files_ns", written_ns)
        else:
            self._recorder.set_fact("saw_all_loads", False)

    @guarded
    def _maps(self, filename: Any = None, *args: Any, **kwargs: Any) -> None:
        """safetensors reads its files in this way. They hold weights, which need not be those of a checkpoint."""
        if self._tracker.training_number < 1 and (written_ns := _written_ns(filename)) is not None:
            self._add_file("mapped_files_ns", written_ns)

    def _add_file(self, fact: str, written_ns: int) -> None:
        self._files_ns[fact] = sorted({*self._files_ns.get(fact, ()), written_ns})[-_MOST_FILES:]
        self._recorder.set_fact(fact, self._files_ns[fact])

    @guarded
    def _gives_its_state(self, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Several optimizers may count differently. A job may also ask in every iteration, for the learning rate."""
        number = self._tracker.training_number
        if number >= 1 and len(self._optimizers.with_state) == 1 and len(self._earlier_updates) < _MOST_CHANGES:
            earlier = None if (updates := _updates(optimizer)) is None else updates - number
            self._earlier_updates.add(earlier)
            self._recorder.set_fact("earlier_updates", earlier if len(self._earlier_updates) < _MOST_CHANGES else None)

    @guarded
    def _restored(self, optimizer: Any, error: BaseException | None, result: object) -> None:
        """Accelerate gives a new optimizer its own empty state back, to move it to the device."""
        number, latest = self._tracker.training_number, self._latest_load
        if error is None and number < 1 and optimizer.state:
            self._recorder.set_fact("restored_optimizer", True)
            self._recorder.set_fact("restored_updates", _updates(optimizer))
        elif error is None and latest and latest[0] == number >= 1 and len(self._rollbacks) < MAX_ROLLBACKS:
            self._rollbacks, self._latest_load = [*self._rollbacks, (self._recorder.now_ns(), latest[1])], None
            self._recorder.set_fact("rollbacks", self._rollbacks)
