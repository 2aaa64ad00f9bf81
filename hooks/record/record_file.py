"""A rank's file on a disk that may fill up, or lose it. Only the writer's thread comes here."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Callable, Protocol

from rankprof.hooks.record.encoder import Encoder
from rankprof.hooks.record.run_folder import create_record
from rankprof.schema import DROPPED_LINES, Fact, Header, Line, record_name

WhileOpen = Callable[[Path], contextlib.AbstractContextManager[object]]

_CHUNK_BYTES = 1 << 18
_TAIL_BYTES = 1 << 16


class Digest(Protocol):
    """A short form of the record, which is kept up beside it."""

    def add(self, line: Line) -> Fact | None: ...
    def flush(self) -> None: ...
    def close(self, whole: bool) -> None: ...


MakeDigest = Callable[[Path, Header], "Digest | None"]


class RecordFile:
    def __init__(self, root: Path, header: Header, while_open: WhileOpen, make_digest: MakeDigest) -> None:
        self._root, self._while_open, self._make_digest = root, while_open, make_digest
        self._digest: Digest | None = None
        self._facts: dict[str, Any] = {}
        self._open = contextlib.ExitStack()
        self._create(header)

    def _create(self, header: Header) -> None:
        self.folder, self._file = create_record(self._root, header.run_id, header.rank)
        self._open.close()
        self._open.callback(os.close, self._file)
        self._header, self._encoder = header._replace(run_id=self.folder.name), Encoder()
        self._path, self._unwritten, self._lines = self.folder / record_name(header.rank), bytearray(), 0
        for line in (self._header, *(Fact(*pair) for pair in self._facts.items())):
            self._unwritten += self._encoder.encode(line)
        self._open.enter_context(self._while_open(self._path))
        self._close_digest(whole=False)
        with contextlib.suppress(OSError):
            self._digest = self._make_digest(self.folder, self._header)
        for pair in list(self._facts.items()):
            self._tell_digest(Fact(*pair))

    def _tell_digest(self, line: Line) -> None:
        learnt = None if self._digest is None else self._digest.add(line)
        if learnt is not None and learnt.value != self._facts.get(learnt.key):
            self.add(learnt)

    def _close_digest(self, whole: bool) -> None:
        digest, self._digest = self._digest, None
        if digest is not None:
            digest.close(whole)

    def add(self, line: Line) -> None:
        """What cannot be written is kept for the next `flush`."""
        if type(line) is Fact:
            self._facts[line.key] = line.value
        self._unwritten += self._encoder.encode(line)
        self._lines += 1
        self._tell_digest(line)
        if len(self._unwritten) >= _CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        while self._unwritten:
            del self._unwritten[: os.write(self._file, self._unwritten)]

    def flush_digest(self) -> None:
        with contextlib.suppress(OSError):
            if self._digest is not None:
                self._digest.flush()

    def start_again_if_deleted(self) -> int | None:
        """Returns how many lines were lost with the file, or None if it is still there."""
        if os.fstat(self._file).st_nlink:
            return None
        lost = self._lines
        self._create(self._header)
        return lost

    def end_in_place(self, lines: list[Line], dropped: int) -> None:
        """On a full disk, the last lines give up their room, so the record can say what it lacks and how it ended."""
        with self._path.open("r+b", buffering=0) as file:
            start = file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            tail = file.read() or b""
            room = len(b"".join(map(Encoder().encode, [Fact(DROPPED_LINES, 1 << 62), *lines])))
            kept = tail.rfind(b"\n", 0, max(0, len(tail) - room)) + 1
            if kept:
                dropped += (tail[kept:] + self._unwritten).count(b"\n")
                file.seek(start + kept)
                file.write(b"".join(map(Encoder().encode, [Fact(DROPPED_LINES, dropped), *lines])))
                file.truncate()

    def close(self, whole: bool) -> None:
        self._close_digest(whole)
        self._open.close()
