"""Notes when the files were written that a job loads before it trains. That tells which checkpoint it resumes from."""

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

_MOST_FILES = 16


class Resuming:
    def __init__(self, context: Context) -> None:
        self._recorder, self._tracker, self._patches = context.recorder, context.tracker, context.patches
        self._written_ns: list[int] = []
        self._patches.wrap(torch, "load", wrap_call(self._loads))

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
        if self._tracker.training_number < 1 and isinstance(f, (str, os.PathLike, io.BufferedReader)):
            with contextlib.suppress(OSError, ValueError):
                written_ns = os.stat(f.fileno() if isinstance(f, io.BufferedReader) else f).st_mtime_ns
                self._written_ns = sorted({*self._written_ns, written_ns})[-_MOST_FILES:]
                self._recorder.set_fact("loaded_files_ns", self._written_ns)
                return
        self._recorder.set_fact("saw_all_loads", False)
