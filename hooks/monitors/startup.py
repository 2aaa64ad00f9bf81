"""Leaves a record of a job that hangs or crashes before it trains.

A rank's record opens when it first trains. Until then a thread watches its main thread. A rank that crashes, has
waited long for its peers, is far behind them, or takes so much memory that it may be killed, makes a folder, which is
named after the launch. Every rank that sees this folder keeps a short record there of where it is, and removes that
once it trains, or ends well.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
import time
from pathlib import Path
from typing import Any, Callable

import psutil

from rankprof.files import replace
from rankprof.hooks.core.guard import guard, guarded, guarded_cleanup
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.stacks import stack_of_error, stack_of_thread
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.hooks.record.encoder import Encoder
from rankprof.hooks.record.identity import distributed, find_rank_info, launch_id
from rankprof.hooks.record.role import find_role
from rankprof.hooks.record.run_folder import link_latest, name_for_launch
from rankprof.schema import (
    CRASHED,
    FINISHED,
    SIGTERM_SUFFIX,
    WAITS_FOR_PEERS,
    End,
    Fact,
    Header,
    Heartbeat,
    HostMemory,
    Incident,
    Issued,
    Line,
    latest_link,
    pid_namespace,
    record_name,
)

_LOOK_EVERY_S = 1.0
_LONG_WAIT_NS = 3_500_000_000
_MUCH_MEMORY_BYTES = 4 << 30  # resident


class StartupWatcher:
    def __init__(self, tracker: IterationTracker, patches: Patches) -> None:
        self.issued: Callable[[int], tuple[Issued, ...]] = lambda names: ()
        self._tracker, self._recorder = tracker, tracker.recorder
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._header: Header | None = None  # of the short record
        self._written: Path | None = None
        self._linked = False
        self._waited_ns = 0  # for its peers, when it was last seen to
        self._began_s = time.time()
        for name in ("rendezvous", "_new_process_group_helper"):
            patches.wrap(loaded("torch.distributed.distributed_c10d"), name, wrap_call(self._start))
        self._recorder.on_open.append(self._name_the_launch)
        if distributed():
            self._start()

    @property
    def _has_begun(self) -> bool:
        """A rank's first collective may come after its first update, and so in its second iteration."""
        return self._tracker.ended > 1 and self._recorder.header is not None

    @guarded
    def _start(self, *args: Any, **kwargs: Any) -> None:
        if self._thread is None and not self._has_begun:
            self._thread = threading.Thread(target=self._watch, name="rankprof-startup", daemon=True)
            self._thread.start()

    def _name_the_launch(self) -> None:
        """A reader looks in the folders of that name for the ranks that this run lacks."""
        if self._recorder.rank_info.world_size > 1:
            self._recorder.set_fact("launch", launch_id(self._recorder.rank_info))

    @guarded_cleanup
    def _watch(self) -> None:
        recorder, stack, since_ns = self._recorder, tuple[str, ...](), 0
        while not self._ended.wait(_LOOK_EVERY_S) and not self._has_begun and not guard.disabled:
            before, stack = stack, stack_of_thread(threading.main_thread().ident)
            since_ns = since_ns if stack == before else recorder.now_ns()
            # The group may be made or destroyed meanwhile, and the disk may fail, for which the writer warns.
            with contextlib.suppress(OSError, ValueError, RuntimeError, psutil.Error):
                self._look(stack, recorder.now_ns() - since_ns)
        if not self._ended.is_set():
            self._remove()

    def _look(
        self, stack: tuple[str, ...], still_ns: int, last_lines: tuple[Line, ...] = (), has_crashed: bool = False
    ) -> None:
        recorder = self._recorder
        if self._header is None:
            if (rank_info := find_rank_info()).world_size == 1:
                return
            # Peers that are still starting write to their folder at each look, so a late rank joins them.
            name = name_for_launch(recorder.root, launch_id(rank_info), rank_info.rank, self._began_s - _LOOK_EVERY_S)
            self._header = recorder.new_header(name, rank_info)
        header, folder = self._header, recorder.root / self._header.run_id
        waits = any(map(WAITS_FOR_PEERS.search, stack[-1:]))
        self._waited_ns = still_ns if waits else self._waited_ns
        memory = HostMemory(recorder.now_ns(), psutil.Process().memory_info().rss, 0)
        # On an accelerator, a rank that has begun to train may wait for its peers at any line.
        is_held_up = still_ns >= _LONG_WAIT_NS and (waits or bool(self._tracker.open))
        may_be_killed = memory.own_bytes > _MUCH_MEMORY_BYTES
        wants_a_record = has_crashed or is_held_up or may_be_killed or self._is_late(header.rank)
        if wants_a_record:
            folder.mkdir(parents=True, exist_ok=True)
        if recorder.header is not None:
            self._remove(with_folder=False)
        elif folder.is_dir():
            facts = {
                "starting": True,
                "config": recorder.settings.config,
                "role": find_role().name,
                "pid_namespace": pid_namespace(),
                "process_start_ns": None if recorder.opened_in_process else recorder.process_start_ns(),
            }
            position = Heartbeat(recorder.now_ns(), still_ns, [], operations=self.issued(64), stack=stack)
            if self._written is None and not last_lines:
                recorder.sigterm.keep_while_starting(folder / record_name(header.rank))
            self._written = folder / record_name(header.rank)
            lines = header, *itertools.starmap(Fact, facts.items()), memory, position, *last_lines
            replace(self._written, map(Encoder().encode, lines))
            if last_lines:
                self._written.with_suffix(SIGTERM_SUFFIX).unlink(missing_ok=True)
            if wants_a_record and not self._linked:
                self._link(folder, header.rank)

    def _is_late(self, rank: int) -> bool:
        """Whether peers have long been training without it. Their hosts may run ahead, and so never seem to wait."""
        link = latest_link(self._recorder.root)
        with contextlib.suppress(OSError):
            is_due = self._began_s <= link.lstat().st_mtime < time.time() - _LONG_WAIT_NS / 1e9
            return is_due and self._recorder.header is None and not (link / record_name(rank)).exists()
        return False

    def _link(self, folder: Path, rank: int) -> None:
        """A link that was made since this process began leads to the ranks of this launch that already train."""
        link, self._linked = latest_link(folder.parent), True
        if not link.exists() or link.lstat().st_mtime < self._began_s:
            link_latest(folder, rank)

    def _remove(self, with_folder: bool = True) -> None:
        written, self._written = self._written, None
        with contextlib.suppress(OSError):  # other ranks' records are still there
            if written is not None:
                written.unlink(missing_ok=True)
                written.with_suffix(SIGTERM_SUFFIX).unlink(missing_ok=True)
            if with_folder and self._header is not None:
                (self._recorder.root / self._header.run_id).rmdir()
                if os.readlink(link := latest_link(self._recorder.root)) == self._header.run_id:
                    link.unlink()

    def close(self, status: str, error: BaseException | None, incidents: list[Incident]) -> None:
        """Call this after the rank's own record has been opened, if it is to have one."""
        self._ended.set()
        if self._thread is not None:
            self._thread.join(0.5)
        if error is None or status == FINISHED or self._recorder.header is not None:
            self._remove(with_folder=status == FINISHED or self._has_begun)
            return
        timed_out = any(re.search("[Tt]ime(d )?out", each.message) for each in incidents)
        # A process that never began to join may be no rank, so it writes only where its peers already wait.
        # One that has had a run would hide that with a new folder.
        has_crashed = status == CRASHED and self._thread is not None and not self._recorder.opened_in_process
        last_lines = *incidents, End(self._recorder.now_ns(), status, None)
        with contextlib.suppress(OSError, ValueError, RuntimeError, psutil.Error):
            self._look(stack_of_error(error), max(self._waited_ns, _LONG_WAIT_NS) * timed_out, last_lines, has_crashed)
