"""A rank's file on a disk that may fill up, or lose it. Only the writer's thread comes here."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Callable

from rankprof.hooks.encoder import Encoder
from rankprof.hooks.run_folder import create_record
from rankprof.schema import DROPPED_LINES, Fact, Header, Line, record_name

WhileOpen = Callable[[Path], contextlib.AbstractContextManager[object]]

_CHUNK_BYTES = 1 << 18
_TAIL_BYTES = 1 << 16


class RecordFile:
    def __init__(self, root: Path, header: Header, while_open: WhileOpen) -> None:
        self._root, self._while_open = root, while_open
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

    def add(self, line: Line) -> None:
        """What cannot be written is kept for the next `flush`."""
        if type(line) is Fact:
            self._facts[line.key] = line.value
        self._unwritten += self._encoder.encode(line)
        self._lines += 1
        if len(self._unwritten) >= _CHUNK_BYTES:
            self.flush()

    def flush(self) -> None:
        while self._unwritten:
            del self._unwritten[: os.write(self._file, self._unwritten)]

    def start_again_if_deleted(self) -> int | None:
        """Returns how many lines went with it."""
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

    def close(self) -> None:
        self._open.close()
