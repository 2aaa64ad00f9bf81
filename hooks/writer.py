"""Appends a rank's record from a thread of its own, so that the job never waits for the disk."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

from rankprof.hooks.encoder import Encoder
from rankprof.hooks.guard import guard, guarded_cleanup
from rankprof.hooks.run_folder import check_writable, create_record
from rankprof.schema import Detail, Header, Iteration, Line, record_name
from rankprof.text import say

FLUSH_EVERY_S = 0.25
# Lines and rows that may wait for the disk. Past this, new ones are dropped and counted.
MAX_BACKLOG = 400_000
_CHECK_WAIT_S = 1.0
_CLOSE_WAIT_S = 1.5
_CHUNK_BYTES = 1 << 18


def _weight(line: Line) -> int:
    return 1 + len(line.rows) if isinstance(line, Detail) else 1


class Writer:
    """The first line that it is given must be the header."""

    def __init__(
        self,
        root: Path,
        heartbeat: Callable[[], Line | None] = lambda: None,
        periodic: Sequence[Callable[[Path], None]] = (),
        while_open: Callable[[Path], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.folder: Path | None = None
        self.dropped = 0
        self._root, self._heartbeat, self._while_open = root, heartbeat, while_open
        self._periodic = periodic
        self._open = contextlib.ExitStack()
        self._lines: collections.deque[Line] = collections.deque()
        self._aside: collections.deque[Line] = collections.deque(maxlen=16)
        self._given = self._taken = 0  # weights; each is changed by one thread
        self._encoder = Encoder()
        self._unwritten = bytearray()
        self._file: int | None = None
        self._warned = self._failing = False
        self._closing = False
        self._checked, self._wake, self._flushed = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="rankprof-writer", daemon=True)
        self._thread.start()

    def await_check(self) -> None:
        """Gives the warning about an unwritable folder time to come before the job's first iteration."""
        self._checked.wait(_CHECK_WAIT_S)

    def write(self, line: Line) -> None:
        if self._given - self._taken >= MAX_BACKLOG and isinstance(line, (Iteration, Detail)):
            self.dropped += 1
            self._warn("the disk is not keeping up")
            return
        self._given += _weight(line)
        self._lines.append(line)

    def write_aside(self, line: Line) -> None:
        """For a thread other than the job's. Only the latest few such lines wait for a stalled disk."""
        self._aside.append(line)

    def flush(self) -> None:
        """Waits a moment for what has been given so far to reach the file."""
        self._flushed.clear()
        self._wake.set()
        self._flushed.wait(FLUSH_EVERY_S)

    def close(self) -> bool:
        """Returns whether the whole record reached its file. It gives up on a disk that has stalled."""
        self._closing = True
        self._wake.set()
        taken = -1
        while self._thread.is_alive() and taken != self._taken:
            taken = self._taken
            self._thread.join(_CLOSE_WAIT_S)
        if self._thread.is_alive():
            self._warn("the disk has stalled")
            return False
        return self.folder is not None and not self._failing and not self._lines

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            say(f"cannot write the record in {self._root}: {cause}. The job goes on; RANKPROF_DIR sets the folder")

    @guarded_cleanup
    def _run(self) -> None:
        self._attempt(lambda: check_writable(self._root))
        self._checked.set()
        while not self._closing:
            self._wake.wait(FLUSH_EVERY_S)
            self._wake.clear()
            self._attempt(self._flush)
            self._flushed.set()
            if self.folder is not None and not guard.shut:
                self._tend(self.folder)
        self._attempt(self._flush)
        failed = self._failing
        self._attempt(self._open.close)
        self._failing |= failed

    @guarded_cleanup
    def _tend(self, folder: Path) -> None:
        for action in self._periodic:
            action(folder)

    def _attempt(self, action: Callable[[], None]) -> None:
        """What could not be written is kept, and tried again: a full disk may get room."""
        try:
            action()
            self._failing = False
        except (OSError, ValueError) as error:  # a path with a null byte gives the second
            self._failing = True
            self._warn(getattr(error, "strerror", None) or str(error))

    def _flush(self) -> None:
        if self._file is None:
            if not self._lines:
                return
            self._create()
        self._drain()
        while self._lines:
            line = self._lines.popleft()
            self._unwritten += self._encoder.encode(line)
            self._taken += _weight(line)
            if len(self._unwritten) >= _CHUNK_BYTES:
                self._drain()
        while self._aside:
            self._unwritten += self._encoder.encode(self._aside.popleft())
        if not self._closing and (beat := self._heartbeat()) is not None:
            self._unwritten += self._encoder.encode(beat)
        self._drain()
        assert self._file is not None
        if os.fstat(self._file).st_nlink == 0:
            raise OSError("its file has been deleted")

    def _create(self) -> None:
        header = self._lines[0]
        assert isinstance(header, Header)
        self.folder, self._file = create_record(self._root, header.run_id, header.rank)
        self._lines[0] = header._replace(run_id=self.folder.name)
        self._open.callback(os.close, self._file)
        self._open.enter_context(self._while_open(self.folder / record_name(header.rank)))

    def _drain(self) -> None:
        assert self._file is not None
        while self._unwritten:
            del self._unwritten[: os.write(self._file, self._unwritten)]
