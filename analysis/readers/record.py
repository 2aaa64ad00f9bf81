"""One rank's file, read."""

from __future__ import annotations

import bisect
import collections
import contextlib
import copy
import heapq
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Callable, TypeVar

import numpy as np
from msgspec import ValidationError, convert, json
from msgspec.structs import astuple

from rankprof import schema
from rankprof.analysis.arrays import Array
from rankprof.analysis.readers import decoder, lines
from rankprof.analysis.readers.decoder import DAMAGE, RecordError, Unreadable
from rankprof.analysis.tables.iterations import Iterations
from rankprof.redaction import redact_message
from rankprof.schema import (
    Capture,
    Collection,
    Compilation,
    Detail,
    End,
    FirstCall,
    Header,
    Health,
    Heartbeat,
    HostMemory,
    Incident,
    Iteration,
    MemorySnapshot,
    Save,
    Stacks,
    Steal,
)

T = TypeVar("T")

_KNOWN_TYPES = (
    "header",
    "define",
    "iteration",
    "detail",
    "heartbeat",
    "health",
    "incident",
    "end",
    "stacks",
    "compilation",
    "first_call",
    "host_memory",
    "steal",
    "collection",
    "save",
)
_ANOTHER_RECORD = "another record begins"
_HEALTH_KEPT = 30
_STEALS_KEPT = 4096
_HOST_MEMORY_KEPT = 512  # readings, which are thinned evenly
_EVENTS_KEPT = 10_000  # compilations, first calls, or garbage collections
_SAVES_KEPT = 1_000_000
_DETAILS_HELD = 64
_BATCH_BYTES = 1 << 18
_MOST_DAMAGED = 10_000


def read_header(path: Path) -> Header:
    try:
        if not path.is_file():
            raise RecordError(f"{path} is not a file")
        with path.open("rb") as file:
            return decoder.decode_header(file.readline(schema.MAX_LINE_BYTES), path)
    except OSError as error:
        raise RecordError(f"{path} cannot be read: {error.strerror}") from None


def _whole_lines(file: BinaryIO) -> list[bytes]:
    return io.BytesIO(file.read(_BATCH_BYTES) + file.readline(schema.MAX_LINE_BYTES)).readlines()


class Record:
    """Iterations are held in memory. Detail is far larger, and is read again each time that it is asked for."""

    def __init__(self, path: Path, header: Header, keep: int | None = None) -> None:
        """`keep` is for following a job. Only so many of each phase's iterations are held, with some detail."""
        self.path, self.header, self.rank = path, header, header.rank
        self.phases: dict[str, Iterations] = {}
        self.detailed: dict[str, dict[int, tuple[int, int, int]]] = {}  # by phase and number: offset, size and line
        self.sampled: dict[str, dict[int, tuple[int, int, int]]] = {}  # the same, for stack samples
        self.compilations: collections.deque[Compilation] = collections.deque(maxlen=_EVENTS_KEPT)
        self.first_calls: collections.deque[FirstCall] = collections.deque(maxlen=_EVENTS_KEPT)
        self.first_call_line = 0  # of the latest
        self.host_memory: list[HostMemory] = []
        self.steals: collections.deque[Steal] = collections.deque(maxlen=_STEALS_KEPT)
        self.collections: collections.deque[Collection] = collections.deque(maxlen=_EVENTS_KEPT)
        self.saves: collections.deque[Save] = collections.deque(maxlen=_SAVES_KEPT)
        self.incidents: list[Incident] = []
        self.heartbeat: Heartbeat | None = None  # the last, unless an iteration followed it
        self.health: collections.deque[Health] = collections.deque(maxlen=_HEALTH_KEPT)
        self.end: End | None = None
        self.exit_status: int | None = None  # None unless the rank has left its mark of having closed the record
        self.torn = False
        self.damaged_lines: set[int] = set()
        self.unreadable: str | None = None  # why the rest of the file was not read
        self.modified_ns = 0  # by the file system's clock
        self.bytes_read = 0
        self.started_again = False  # the file has been deleted and made anew since it was first read
        self._keep = keep
        self._overdue: set[tuple[str, int]] = set()
        self._held: dict[int, Detail] = {}  # by offset
        self._definitions = decoder.Definitions()
        self._facts: dict[str, Any] = {}
        self._line_number = 0
        self.read_on()

    def read_on(self) -> None:
        """Reads what has been appended since the last call."""
        self.torn, self.unreadable = False, None
        # The status of a bare `raise SystemExit` is known only once Python has shut down.
        with contextlib.suppress(OSError):
            self.exit_status = sum((self.path.parent / schema.CLOSED_FOLDER / str(self.rank)).read_bytes()[:1])
        tables = collections.defaultdict(list, {phase: [table] for phase, table in self.phases.items()})
        try:
            with self.path.open("rb", buffering=1 << 16) as file:
                status = os.fstat(file.fileno())
                self.modified_ns, self.started_again = status.st_mtime_ns, status.st_size < self.bytes_read
                file.seek(self.bytes_read)
                while not self.torn and self.unreadable is None and (batch := _whole_lines(file)):
                    for table in self._read_batch(batch):
                        tables[table.phase].append(table)
        except OSError as error:
            self.unreadable = error.strerror
        self.phases = {phase: Iterations.joined(own) for phase, own in tables.items()}
        if self._keep is not None:
            self._forget_before({phase: table.numbers[-self._keep :][0] for phase, table in self.phases.items()})

    def _read_batch(self, batch: list[bytes]) -> list[Iterations]:
        """Most lines are iterations, and a long run has millions. So only the others are looked at one by one."""
        decoded, iteration_type = decoder.decode_lines(self.header, batch)
        offsets = list(itertools.accumulate(map(len, batch), initial=self.bytes_read))
        others, count = [at for at, line in enumerate(decoded) if type(line) is not iteration_type], len(batch)
        for before, at in zip([-1, *others], others):
            self.heartbeat = self.heartbeat if at == before + 1 else None
            if not self._read_line(decoded[at], batch[at], offsets[at], self._line_number + at + 1):
                count = at
                break
        else:
            self.heartbeat = self.heartbeat if others[-1:] == [count - 1] else None
        places = np.delete(np.arange(count), others[: bisect.bisect_left(others, count)])
        values, numbers = [decoded[at].v for at in places.tolist()], places + self._line_number + 1
        self.bytes_read, self._line_number = offsets[count], self._line_number + count
        return decoder.decode_iterations(self.header, self._definitions.phases, values, numbers, self.damaged_lines)

    def _read_line(self, line: Any, raw: bytes, offset: int, number: int) -> bool:
        """Returns whether the reading can go on."""
        try:
            with contextlib.suppress(*DAMAGE):
                if number > 1:
                    self._take(line, (offset, len(raw), number))
                return True
            return self._can_skip(raw, number)
        except Unreadable as error:
            self.unreadable = f"at line {number}, {error}"
            return False

    def _can_skip(self, raw: bytes, number: int) -> bool:
        """For a line that could not be used. One that has no end yet is left for the next reading."""
        if len(raw) >= schema.MAX_LINE_BYTES:
            raise Unreadable(f"the line is over {schema.MAX_LINE_BYTES >> 20} MiB long")
        if decoder.HEADER_START in raw:  # it was appended to a torn line
            raise Unreadable(_ANOTHER_RECORD)
        if not raw.endswith(b"\n"):
            self.torn = bool(raw.strip())
            return not self.torn
        with contextlib.suppress(*DAMAGE):
            if not raw.strip() or json.decode(raw, type=lines.AnyLine).type not in _KNOWN_TYPES:
                return True
        self.damaged_lines.add(number)
        if len(self.damaged_lines) > _MOST_DAMAGED:
            raise Unreadable(f"over {_MOST_DAMAGED:,} of its lines are damaged")
        return True

    def _take(self, line: Any, place: tuple[int, int, int]) -> None:
        if isinstance(line, lines.DetailPlace):
            self.detailed.setdefault(self._definitions.phases[line.p], {})[line.i] = place
        elif isinstance(line, lines.StacksPlace):
            self.sampled.setdefault(phase := self._definitions.phases[line.p], {})[line.i] = place
            self._overdue.update([] if line.whole else [(phase, line.i)])
        elif isinstance(line, lines.Compilation):
            self.compilations.append(Compilation(*astuple(line)))
        elif isinstance(line, lines.FirstCall):
            self.first_calls.append(self._definitions.first_call(line))
            self.first_call_line = place[2]
        elif isinstance(line, lines.HostMemory):
            if len(self.host_memory) >= _HOST_MEMORY_KEPT:
                del self.host_memory[1::2]
            self.host_memory.append(HostMemory(*astuple(line)))
        elif isinstance(line, lines.Steal):
            self.steals.append(Steal(*astuple(line)))
        elif isinstance(line, lines.Collection):
            self.collections.append(Collection(*astuple(line)))
        elif isinstance(line, lines.Save):
            self.saves.append(Save(*astuple(line)))
        elif isinstance(line, lines.Define) and line.of == "fact":
            self._facts[str(line.id)] = decoder.decode_value(line.value)
            if len(self._facts) > schema.MAX_FACTS:
                raise Unreadable(f"it states over {schema.MAX_FACTS:,} facts")
        elif isinstance(line, lines.Define):
            self._definitions.add(line)
        elif isinstance(line, lines.Health):
            self.health.append(Health(*astuple(line)))
        elif isinstance(line, lines.Heartbeat):
            last, beat = self.heartbeat, self._definitions.heartbeat(line)
            same_stall = last is not None and not beat.stack and beat.idle_ns > last.idle_ns
            self.heartbeat = beat._replace(stack=last.stack) if last is not None and same_stall else beat
        elif isinstance(line, lines.Incident):
            self.incidents.append(Incident(line.at_ns, line.kind, redact_message(line.message, [])))
        elif isinstance(line, lines.End):
            self.end = End(*astuple(line))
            if line.status == schema.FINISHED and (code := self.exit_status):
                self.end = self.end._replace(
                    status=schema.STOPPED if code in schema.SIGNAL_EXIT_CODES else schema.CRASHED
                )
                self.incidents.append(Incident(line.at_ns, schema.EXCEPTION, f"SystemExit: {code}"))
        else:
            raise ValueError if line is None else Unreadable(_ANOTHER_RECORD)

    def _forget_before(self, firsts: Mapping[str, int]) -> None:
        self.phases = {phase: table.take(table.numbers >= firsts[phase]) for phase, table in self.phases.items()}
        self.detailed, self.sampled = (
            {
                phase: {number: place for number, place in places.items() if number >= firsts.get(phase, 0)}
                for phase, places in by_phase.items()
            }
            for by_phase in (self.detailed, self.sampled)
        )

    def since(self, firsts: Mapping[str, int]) -> Record:
        """A copy that begins at these numbers, by phase. This record must have those iterations or later ones."""
        recent = copy.copy(self)
        recent._forget_before(firsts)
        return recent

    def details(
        self, phase: str | None = None, numbers: Iterable[int] | None = None
    ) -> Iterator[tuple[Iteration, Detail]]:
        """Each detailed iteration, with its summary; or those of one phase; or only some of those."""
        wanted = sorted(
            (places[number], name, row)
            for name, places in self.detailed.items()
            if phase in (None, name) and name in self.phases
            for number in (places if numbers is None else places.keys() & numbers)
            if (row := self.phases[name].row_of(number)) is not None
        )
        try:
            with self.path.open("rb", buffering=0) as file:
                for place, name, row in wanted:
                    if (detail := self._held.get(place[0]) or self._read_detail(file, *place)) is not None:
                        yield self.phases[name].iteration(row), detail
        except OSError as error:
            self.unreadable = error.strerror

    def stacks(self, phase: str, numbers: Iterable[int]) -> Iterator[Stacks]:
        """The stack samples of some iterations that have them."""
        try:
            with self.path.open("rb", buffering=0) as file:
                for offset, size, line in (self.sampled[phase][number] for number in numbers):
                    file.seek(offset)
                    try:
                        stacks = self._definitions.stacks(file.read(size))
                    except DAMAGE:
                        self.damaged_lines.add(line)
                    else:
                        yield stacks
        except OSError as error:
            self.unreadable = error.strerror

    def overdue(self, phase: str) -> list[int]:
        """The numbers of the iterations whose sampling began only when they were overdue."""
        return [number for number in self.sampled.get(phase, ()) if (phase, number) in self._overdue]

    def with_times(self, phase: str, count: Callable[[Array], None]) -> Iterator[tuple[Iteration, Detail]]:
        """A phase's details. Before each, and at the end, `count` is given the times of the timed iterations so far."""
        table, counted = self.phases[phase], 0
        numbers, times_ns = table.numbers[table.timed], table["device_ns"][table.timed]
        for iteration, detail in self.details(phase):
            start, counted = counted, max(counted, int(numbers.searchsorted(iteration.number, "right")))
            count(times_ns[start:counted])
            yield iteration, detail
        count(times_ns[counted:])

    def iterations(self) -> Iterator[Iteration]:
        """Of all phases, in the order of their lines."""
        places = (
            zip(table["line"].tolist(), itertools.repeat(phase), itertools.count())
            for phase, table in self.phases.items()
        )
        return (self.phases[phase].iteration(row) for _, phase, row in heapq.merge(*places))

    def _read_detail(self, file: BinaryIO, offset: int, size: int, line: int) -> Detail | None:
        file.seek(offset)
        try:
            detail = self._definitions.detail(file.read(size))
        except DAMAGE:
            self.damaged_lines.add(line)
            return None
        if self._keep is not None:
            self._held[offset] = detail
            if len(self._held) > _DETAILS_HELD:
                del self._held[min(self._held)]
        return detail

    def fact(self, key: str, kind: type[T]) -> T | None:
        value = self._facts.get(key)
        return value if isinstance(value, kind) else None

    def fact_as(self, key: str, kind: type[T]) -> T | None:
        """A fact with a structure. None if it is absent or does not have that structure."""
        try:
            return convert(self._facts.get(key), kind)
        except ValidationError:
            return None

    def texts(self, key: str) -> list[str]:
        """A fact that is a list of strings."""
        return [text for text in self.fact(key, list) or [] if isinstance(text, str)]

    def snapshot(self, key: str) -> MemorySnapshot | None:
        if (fact := self.fact(key, dict)) is None:
            return None
        values = (
            (fact.get(name), str if name in ("phase", "part", "module") else int) for name in MemorySnapshot._fields
        )
        return MemorySnapshot._make(value if type(value) is expected else None for value, expected in values)

    @property
    def captures(self) -> list[Capture]:
        text = str, type(None)
        kinds: tuple[Any, ...] = int, str, int, int, text, bool, text, text
        objects = (each for each in self.fact("captures", list) or [] if isinstance(each, dict))
        listed = ([each.get(name) for name in Capture._fields] for each in objects)
        return [Capture._make(values) for values in listed if all(map(isinstance, values, kinds))]

    def loads_data(self, phase: str) -> bool:
        """Whether the phase's batches came through a loader or `iterate`. If not, its data time was not measured."""
        return bool(self.phase_facts(phase).get("loads_data") or (self.phases[phase]["data_us"] > 0).any())

    def calls_overlap(self, phase: str) -> bool:
        """Whether calls of inference were left out, since other threads' calls were running."""
        return bool(self.phase_facts(phase).get("calls_overlap"))

    def phase_facts(self, phase: str) -> dict[str, Any]:
        facts = (self.fact("phases", dict) or {}).get(phase)
        return facts if isinstance(facts, dict) else {}

    @property
    def device(self) -> str:
        return self.fact("device", str) or self.header.device

    @property
    def last(self) -> Iteration | None:
        """An iteration that holds others is written after them, so this one has the latest readings."""
        table = max(self.phases.values(), key=lambda table: int(table["line"][-1]), default=None)
        return None if table is None else table.iteration(-1)

    @property
    def peak_bytes(self) -> int | None:
        if self.end is not None and self.end.peak_bytes is not None:
            return self.end.peak_bytes
        return None if (last := self.last) is None else last.peak_bytes

    @property
    def whole(self) -> bool:
        """Whether it has all that its rank did, to the end."""
        stopped_early = any(each.kind == schema.PROFILER_ERROR for each in self.incidents)
        return self.end is not None and not (stopped_early or self.damage or self.fact(schema.DROPPED_LINES, int))

    @property
    def damage(self) -> str | None:
        """What was wrong with the lines read so far. A torn last line is no damage: a killed job leaves one."""
        if self.unreadable is not None:
            return f"{self.path} was read only in part: {self.unreadable}"
        if self.damaged_lines:
            more = f" and {len(self.damaged_lines) - 1} more" if len(self.damaged_lines) > 1 else ""
            return f"{self.path} is damaged at line {min(self.damaged_lines)}{more}; the rest was read"
        return None
