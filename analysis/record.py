"""One rank's file, read."""

from __future__ import annotations

import collections
import functools
import os
import re
from array import array
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from rankprof.analysis.decoder import Decoder, Malformed, PastLimit, RecordError, decode_header
from rankprof.analysis.summaries import PREFIX, Summaries
from rankprof.redaction import redact_message
from rankprof.schema import (
    CLOSED_FOLDER,
    CRASHED,
    DATA,
    DROPPED_LINES,
    EXCEPTION,
    FINISHED,
    MAX_FACTS,
    MAX_LINE_BYTES,
    PROFILER_ERROR,
    SIGNAL_EXIT_CODES,
    STOPPED,
    UNTIMED,
    Capture,
    Detail,
    End,
    Fact,
    Header,
    Health,
    Heartbeat,
    Incident,
    Iteration,
    Line,
)

T = TypeVar("T")

_DETAIL = re.compile(rb'\{"type":"detail","p":(\d{1,9}),"i":(\d{1,18}),')
_HEALTH = b'{"type":"health"'
_HEALTH_KEPT = 30
_DETAILS_HELD = 64
_BATCH_LINES = 4096
_MOST_DAMAGED = 10_000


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
    return not iteration.flags & UNTIMED and iteration.device_ns is not None


class Places:
    """Where one phase's detail lines are in the file."""

    def __init__(self) -> None:
        self.numbers, self.offsets, self.lines = array("q"), array("q"), array("q")

    def add(self, number: int, offset: int, line: int) -> None:
        self.numbers.append(number)
        self.offsets.append(offset)
        self.lines.append(line)

    def keep_last(self, count: int) -> None:
        del self.numbers[:-count], self.offsets[:-count], self.lines[:-count]


class Record:
    """Summaries are held in memory. Detail is far larger, and is read again each time that it is asked for."""

    def __init__(self, path: Path, header: Header, keep: int | None = None) -> None:
        """`keep` is for following a job. Only so many of each phase's iterations are held, with some detail."""
        self.path, self.header, self.rank = path, header, header.rank
        self.summaries = Summaries(header)
        self.detailed: dict[str, Places] = {}  # by phase
        self.incidents: list[Incident] = []
        self.heartbeat: Heartbeat | None = None  # the last, unless an iteration followed it
        self._health: collections.deque[tuple[bytes, int]] = collections.deque(maxlen=_HEALTH_KEPT)
        self.end: End | None = None
        self.torn = False
        self.modified_ns = 0  # by the file system's clock
        self.bytes_read = 0
        self.started_again = False  # the file has been deleted and made anew since it was first read
        self._keep = keep
        self._held: dict[int, Line | None] = {}  # detail, by its offset
        self._decoder = Decoder(header)
        self._facts: dict[str, Any] = {}
        self._line_number = 0
        self._damaged: set[int] = set()
        self._unreadable: str | None = None
        self.read_on()

    def read_on(self) -> None:
        """Reads what has been appended since the last call."""
        self.torn, self._unreadable = False, None
        try:
            with self.path.open("rb", buffering=1 << 16) as file:
                status = os.fstat(file.fileno())
                self.modified_ns, self.started_again = status.st_mtime_ns, status.st_size < self.bytes_read
                file.seek(self.bytes_read)
                while self._read_batch(file) and self._unreadable is None:
                    pass
        except OSError as error:
            self._unreadable = error.strerror

    def _read_batch(self, file: BinaryIO) -> bool:
        """Returns whether there may be more. This loop sees every line of a run, so it does little for each."""
        numbers: list[int] = []
        batch: list[bytes] = []
        offset, number, more = self.bytes_read, self._line_number, False
        for raw in iter(functools.partial(file.readline, MAX_LINE_BYTES), b""):
            if raw[-1] != 10 and not self._whole(raw, number + 1):
                break
            number += 1
            if raw.startswith(PREFIX):
                numbers.append(number)
                batch.append(raw)
                self.heartbeat = None
            elif (found := _DETAIL.match(raw)) and (phase := self._decoder.phases.get(int(found[1]))) is not None:
                self._places(phase).add(int(found[2]), offset, number)
            elif raw.startswith(_HEALTH):
                self._health.append((raw, number))
            elif number > 1:
                self._take(self._decode(raw, number), offset, number)
                if self._unreadable is not None:
                    break
            offset += len(raw)
            if len(batch) == _BATCH_LINES:
                more = True
                break
        self.bytes_read, self._line_number = offset, number
        if batch and not self.summaries.add_regular(numbers, batch, self._decoder.phases):
            for number, raw in zip(numbers, batch):
                if isinstance(line := self._decode(raw, number), Iteration):
                    self.summaries.add(number, line)
        if self._keep is not None:
            for columns in self.summaries.phases.values():
                columns.keep_last(self._keep)
            for places in self.detailed.values():
                places.keep_last(self._keep)
        return more

    def _whole(self, raw: bytes, number: int) -> bool:
        """Whether a line that has no end lacks nothing else."""
        if len(raw) == MAX_LINE_BYTES:
            self._unreadable = f"line {number} is over {MAX_LINE_BYTES >> 20} MiB long"
            return False
        try:
            self._decoder.decode(raw)
        except (Malformed, PastLimit):
            self.torn = bool(raw.strip())
            return False
        return True

    def _decode(self, raw: bytes, number: int) -> Line | None:
        try:
            return self._decoder.decode(raw) if raw.strip() else None
        except Malformed:
            self._damaged.add(number)
            if len(self._damaged) > _MOST_DAMAGED:
                self._unreadable = f"over {_MOST_DAMAGED:,} of its lines are damaged"
        except PastLimit as error:
            self._unreadable = f"at line {number}, {error}"
        return None

    def _take(self, line: Line | None, offset: int, number: int) -> None:
        if isinstance(line, Iteration):
            self.summaries.add(number, line)
            self.heartbeat = None
        elif isinstance(line, Detail):
            self._places(line.phase).add(line.number, offset, number)
        elif isinstance(line, Fact):
            self._facts[line.key] = line.value
            if len(self._facts) > MAX_FACTS:
                self._unreadable = f"at line {number}, it states over {MAX_FACTS:,} facts"
        elif isinstance(line, Heartbeat):
            last = self.heartbeat
            same_stall = last is not None and not line.stack and line.idle_ns > last.idle_ns
            self.heartbeat = line._replace(stack=last.stack) if last is not None and same_stall else line
        elif isinstance(line, Incident):
            self.incidents.append(line._replace(message=redact_message(line.message, [])))
        elif isinstance(line, End):
            self.end = line
            if line.status == FINISHED and (code := self._exit_status()):
                self.end = line._replace(status=STOPPED if code in SIGNAL_EXIT_CODES else CRASHED)
                self.incidents.append(Incident(line.at_ns, EXCEPTION, f"SystemExit: {code}"))

    def _exit_status(self) -> int:
        """The status of a bare `raise SystemExit` is known only once Python has shut down."""
        try:
            with (self.path.parent / CLOSED_FOLDER / str(self.rank)).open("rb") as file:
                return sum(file.read(1))
        except OSError:
            return 0

    def loads_data(self, phase: str) -> bool:
        """Whether the phase's batches came through a loader or `iterate`. If not, its data time was not measured."""
        facts = (self.fact("phases", dict) or {}).get(phase)
        return (isinstance(facts, dict) and bool(facts.get("loads_data"))) or max(
            self.summaries.phases[phase][DATA]
        ) > 0

    def _places(self, phase: str) -> Places:
        if phase not in self.detailed:
            self.detailed[phase] = Places()
        return self.detailed[phase]

    @property
    def iterations(self) -> list[Iteration]:
        """Made anew each time, and far larger than `summaries`."""
        return list(self.summaries)

    def details(self, phase: str | None = None, numbers: Container[int] = ()) -> Iterator[tuple[Iteration, Detail]]:
        """Each detailed iteration, with its summary; or only some of one phase."""
        wanted = []
        for name, places in self.detailed.items():
            if phase in (None, name) and name in self.summaries.phases:
                index_of = {number: index for index, number in enumerate(self.summaries.phases[name]["number"])}
                wanted += [
                    (offset, line, name, index_of[number])
                    for number, offset, line in zip(places.numbers, places.offsets, places.lines)
                    if (phase is None or number in numbers) and number in index_of
                ]
        try:
            with self.path.open("rb") as file:
                for offset, line, name, index in sorted(wanted):
                    if isinstance(detail := self._detail_at(file, offset, line), Detail):
                        yield self.summaries.phases[name].iteration(name, index), detail
        except OSError as error:
            self._unreadable = error.strerror

    def _detail_at(self, file: BinaryIO, offset: int, line: int) -> Line | None:
        if offset in self._held:
            return self._held[offset]
        file.seek(offset)
        detail = self._decode(file.readline(MAX_LINE_BYTES), line)
        if self._keep is not None:
            self._held[offset] = detail
            if len(self._held) > _DETAILS_HELD:
                del self._held[min(self._held)]
        return detail

    @property
    def health(self) -> list[Health]:
        """The latest readings."""
        return [line for raw, number in self._health if isinstance(line := self._decode(raw, number), Health)]

    @property
    def captures(self) -> list[Capture]:
        text = str, type(None)
        kinds: tuple[Any, ...] = int, str, int, int, text, bool, text, text
        objects = (each for each in self.fact("captures", list) or [] if isinstance(each, dict))
        listed = ([each.get(name) for name in Capture._fields] for each in objects)
        return [Capture._make(values) for values in listed if all(map(isinstance, values, kinds))]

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
        last = self.summaries.last
        return None if last is None else last.peak_bytes

    @property
    def whole(self) -> bool:
        """Whether it has all that its rank did, to the end."""
        stopped_early = any(each.kind == PROFILER_ERROR for each in self.incidents)
        return self.end is not None and not (stopped_early or self.damage or self.fact(DROPPED_LINES, int))

    @property
    def damage(self) -> str | None:
        """What was wrong with the lines read so far. A torn last line is no damage: a killed job leaves one."""
        if self._unreadable is not None:
            return f"{self.path} was read only in part: {self._unreadable}"
        if self._damaged:
            more = f" and {len(self._damaged) - 1} more" if len(self._damaged) > 1 else ""
            return f"{self.path} is damaged at line {min(self._damaged)}{more}; the rest was read"
        return None
