"""One rank's file, read."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable, TypeVar

from rankprof.analysis.decoder import Decoder, Malformed, RecordError, decode_header
from rankprof.schema import (
    MAX_LINE_BYTES,
    UNFINISHED,
    WARMUP,
    Detail,
    End,
    Fact,
    Header,
    Heartbeat,
    Incident,
    Iteration,
    Line,
)

T = TypeVar("T")

_DETAIL = b'{"type":"detail"'
_ITERATION = b'{"type":"iteration"'


def read_header(path: Path) -> Header:
    try:
        if not path.is_file():
            raise RecordError(f"{path} is not a file")
        with path.open("rb") as file:
            return decode_header(file.readline(MAX_LINE_BYTES), path)
    except OSError as error:
        raise RecordError(f"{path} cannot be read: {error.strerror}") from None


def timed(iteration: Iteration) -> bool:
    """Whether an iteration counts in timings."""
    return not iteration.flags & (WARMUP | UNFINISHED) and iteration.device_ns is not None


class Record:
    """Summaries are held in memory. Detail is far larger, and is read again each time that it is asked for."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header, self.rank = path, header, header.rank
        self.iterations: list[Iteration] = []
        self.incidents: list[Incident] = []
        self.heartbeat: Heartbeat | None = None  # the last, unless an iteration followed it
        self.end: End | None = None
        self.torn = False
        self._facts: dict[str, Any] = {}
        self._damaged: set[int] = set()
        self._unreadable: str | None = None
        self._take(self._lines(lambda raw: not raw.startswith(_DETAIL)))

    def _take(self, lines: Iterator[Line]) -> None:
        for line in lines:
            if isinstance(line, Iteration):
                self.iterations.append(line)
                self.heartbeat = None
            elif isinstance(line, Fact):
                self._facts[line.key] = line.value
            elif isinstance(line, Heartbeat):
                self.heartbeat = line
            elif isinstance(line, Incident):
                self.incidents.append(line)
            elif isinstance(line, End):
                self.end = line

    def _lines(self, wanted: Callable[[bytes], bool]) -> Iterator[Line]:
        decoder = Decoder()
        try:
            with self.path.open("rb") as file:
                file.readline(MAX_LINE_BYTES)
                for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=2):
                    whole = raw.endswith(b"\n")
                    if not whole and len(raw) == MAX_LINE_BYTES:
                        self._unreadable = f"line {number} is over {MAX_LINE_BYTES >> 20} MiB long"
                        return
                    try:
                        line = decoder.decode(raw) if (wanted(raw) or not whole) and raw.strip() else None
                    except Malformed:
                        if whole:
                            self._damaged.add(number)
                        else:
                            self.torn = True
                        continue
                    if line is not None:
                        yield line
        except OSError as error:
            self._unreadable = error.strerror

    def details(self) -> Iterator[tuple[Iteration, Detail]]:
        """Each detailed iteration, with its summary."""
        summaries = {(iteration.phase, iteration.number): iteration for iteration in self.iterations}
        for line in self._lines(lambda raw: not raw.startswith(_ITERATION)):
            if isinstance(line, Detail) and (line.phase, line.number) in summaries:
                yield summaries[line.phase, line.number], line

    def fact(self, key: str, kind: type[T]) -> T | None:
        value = self._facts.get(key)
        return value if isinstance(value, kind) else None

    def texts(self, key: str) -> list[str]:
        """A fact that is a list of strings."""
        return [text for text in self.fact(key, list) or [] if isinstance(text, str)]

    @property
    def device(self) -> str:
        return self.fact("device", str) or self.header.device

    @property
    def peak_bytes(self) -> int | None:
        if self.end is not None and self.end.peak_bytes is not None:
            return self.end.peak_bytes
        # An iteration that holds others is written after them, so the last line has the latest reading.
        return self.iterations[-1].peak_bytes if self.iterations else None

    @property
    def damage(self) -> str | None:
        """What was wrong with the lines read so far. A torn last line is no damage: a killed job leaves one."""
        if self._unreadable is not None:
            return f"{self.path} was read only in part: {self._unreadable}"
        if self._damaged:
            more = f" and {len(self._damaged) - 1} more" if len(self._damaged) > 1 else ""
            return f"{self.path} is damaged at line {min(self._damaged)}{more}; the rest was read"
        return None
