"""Appends a rank's record from a thread of its own, so that the job never waits for the disk."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from rankprof.hooks.core.guard import guard, guarded_cleanup
from rankprof.hooks.record.record_file import MakeDigest, RecordFile, WhileOpen
from rankprof.hooks.record.run_folder import check_writable
from rankprof.schema import DROPPED_LINES, Detail, End, Fact, Header, Iteration, Line, Stacks
from rankprof.text import say

# A killed rank may lose half a second. Waking costs more than writing, so it is as rare as that allows.
FLUSH_EVERY_S = 0.4
_PERIODIC_EVERY = 3  # at every third waking, we check that the file is there and run the periodic actions
_WAKE_AT_BACKLOG = 5000  # so that memory does not follow the job's pace
# Lines and rows that may wait for the disk. Past this, iterations are dropped and counted; past twice this, all are.
MAX_BACKLOG = 100_000
_CHECK_WAIT_S = 1.0


class Writer:
    """The first line that it is given must be the header."""

    def __init__(
        self,
        root: Path,
        heartbeat: Callable[[], Line | None] = lambda: None,
        periodic: Sequence[Callable[[Path], None]] = (),
        while_open: WhileOpen = contextlib.nullcontext,
        make_digest: MakeDigest = lambda folder, header: None,
    ) -> None:
        self._make_digest = make_digest
        self._root, self._heartbeat, self._periodic, self._while_open = root, heartbeat, periodic, while_open
        self._lines: collections.deque[Line] = collections.deque()
        self._from_other_threads: collections.deque[Line] = collections.deque(maxlen=16)
        # Only one thread changes each of these counters.
        self._given = self._taken = 0
        self._refused = self._lost = self._dropped_written = 0
        self._wakings = 0
        self._file: RecordFile | None = None
        self._end: End | None = None
        self._warned = self._failing = self._closing = False
        self._checked = threading.Event()
        self._flushed: threading.Event | None = None  # it is set once the lines are on disk, if the job waits for that
        self._alarm = threading.Lock()  # released to wake the thread; waiting on an `Event` costs half as much again
        self._alarm.acquire()
        self._thread = threading.Thread(target=self._run, name="rankprof-writer", daemon=True)
        self._thread.start()

    @property
    def folder(self) -> Path | None:
        return None if self._file is None else self._file.folder

    def await_check(self) -> None:
        """Gives the warning about an unwritable folder time to come before the job's first iteration."""
        self._checked.wait(_CHECK_WAIT_S)

    def write(self, line: Line) -> None:
        backlog = self._given - self._taken
        if (
            backlog >= MAX_BACKLOG
            and type(line) is not End
            and (type(line) in (tuple, Iteration, Detail, Stacks) or backlog >= 2 * MAX_BACKLOG)
        ):
            self._refused += 1
            self._warn("the disk is not keeping up")
            return
        self._given += 1 + line.size if type(line) is Detail else 1
        self._lines.append(line)
        if backlog < _WAKE_AT_BACKLOG <= self._given - self._taken:
            self.wake()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the lock is released already
            self._alarm.release()

    def write_from_another_thread(self, line: Line) -> None:
        """For a thread other than the job's. Only the latest few such lines wait for a stalled disk."""
        self._from_other_threads.append(line)

    def flush(self) -> bool:
        """Waits a moment for what has been given so far to reach the file. Returns False if the disk took longer."""
        flushed = self._flushed = threading.Event()
        self.wake()
        return flushed.wait(FLUSH_EVERY_S)

    def close(self, patience_s: float | None = None) -> bool:
        """Returns whether the whole record reached its file."""
        self._closing = True
        self.wake()
        self._thread.join(patience_s)
        if self._thread.is_alive():
            self._warn("the disk has stalled")
            return False
        return self._file is not None and not self._failing and not self._lines

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            say(f"cannot write the record in {self._root}: {cause}. The job goes on; RANKPROF_DIR sets the folder")

    @guarded_cleanup
    def _run(self) -> None:
        self._attempt(lambda: check_writable(self._root))
        self._checked.set()
        while not self._closing:
            self._alarm.acquire(timeout=FLUSH_EVERY_S)
            flushed, self._wakings = self._flushed, (self._wakings + 1) % _PERIODIC_EVERY
            self._failing = not self._attempt(self._flush)
            if flushed is not None and not flushed.is_set():
                flushed.set()
            if not self._wakings and self._file is not None and not guard.disabled:
                self._run_periodic(self._file)
        self._failing = not self._attempt(self._flush)
        if (file := self._file) is not None:
            if self._failing:
                ends = [line for line in (self._end, *self._lines) if type(line) is End]
                self._attempt(lambda: file.end_in_place(list(ends[-1:]), self._refused + self._lost + len(self._lines)))
            self._failing |= not self._attempt(lambda: file.close(whole=not self._failing))

    @guarded_cleanup
    def _run_periodic(self, file: RecordFile) -> None:
        for action in self._periodic:
            action(file.folder)

    def _attempt(self, action: Callable[[], None]) -> bool:
        """What could not be written is kept, and tried again: a full disk may get room."""
        try:
            action()
        except (OSError, ValueError) as error:  # a path with a null byte gives the second
            self._warn(getattr(error, "strerror", None) or str(error))
            return False
        return True

    def _flush(self) -> None:
        lines = self._lines
        if self._file is None:
            if not lines:
                return
            assert isinstance(lines[0], Header)
            self._file = RecordFile(self._root, lines[0], self._while_open, self._make_digest)
            lines.popleft()
            self._taken += 1
        file = self._file
        if (self._closing or not self._wakings) and (lost := file.start_again_if_deleted()) is not None:
            self._lost += lost
            self._warn("its file was deleted, so it starts again")
        file.flush()
        if (dropped := self._refused + self._lost) != self._dropped_written:
            self._dropped_written = dropped
            file.add(Fact(DROPPED_LINES, dropped))
        while self._from_other_threads and self._end is None:
            file.add(self._from_other_threads.popleft())
        for _ in range(len(lines)):
            line = lines.popleft()
            self._taken += 1 + line.size if type(line) is Detail else 1
            if type(line) is End:
                self._end = line
            file.add(line)
        if not self._closing and not lines and (beat := self._heartbeat()) is not None:
            file.add(beat)
        file.flush()
        file.flush_digest()
