"""Turns decoded lines into the schema's values and into tables, by looking up the names that they give by number."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from typing import Any

import msgspec
import numpy as np
from msgspec import json
from msgspec.structs import astuple

from rankprof import schema
from rankprof.analysis.arrays import Array
from rankprof.analysis.readers import lines
from rankprof.analysis.tables.iterations import Iterations
from rankprof.schema import (
    Call,
    Detail,
    FirstCall,
    Frame,
    Group,
    Header,
    Heartbeat,
    Issued,
    Row,
    Splits,
    Stacks,
    StackSample,
    StepPlan,
)

DAMAGE = (ValueError, LookupError, RecursionError, msgspec.DecodeError)  # what a damaged line raises
HEADER_START = b'{"type":"header"'
_DETAIL_START = re.compile(rb'{"type":"(?:detail|stacks)","p":\d+,"i":\d+(,"whole":\w+)?(?=,)')
_LONG_BYTES = 1000
_DEEPEST_STACK = 1000


class RecordError(ValueError):
    """Input that cannot be read. Its message is one line, and names the file."""


class Unreadable(Exception):
    """The rest of the file is not read. The message says why."""


def decode_value(raw: Any) -> Any:
    value = json.decode(raw)
    level = [value]
    for _ in range(schema.MAX_NESTING):
        inner = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [item for items in inner for item in items]):
            return value
    raise Unreadable(f"a value is nested over {schema.MAX_NESTING} deep")


def decode_header(raw: bytes, path: object) -> Header:
    if not raw:
        raise RecordError(f"{path} is empty")
    name = version = header = None
    with contextlib.suppress(*DAMAGE, Unreadable):
        name, version = astuple(json.decode(raw, type=lines.Version))
        header = Header(*astuple(msgspec.convert(decode_value(raw), lines.Header)))
    if name != schema.FORMAT and not raw.startswith(HEADER_START):
        raise RecordError(f"{path} is not a rankprof record")
    if type(version) is int and version > schema.FORMAT_VERSION:
        newest = schema.FORMAT_VERSION
        raise RecordError(
            f"{path} has format version {version}, and this rankprof reads up to {newest}; upgrade rankprof"
        )
    if header is None or name != schema.FORMAT or type(version) is not int or header.rank >= header.world_size:
        raise RecordError(f"{path} has a damaged header")
    if header.world_size > schema.MAX_RANKS:
        raise RecordError(f"{path} is of a run with over {schema.MAX_RANKS:,} ranks")
    return header


def decode_lines(header: Header, batch: list[bytes]) -> tuple[list[Any], type]:
    """A line that cannot be decoded gives None. It also gives the class of the iterations."""
    line_decoder, iteration_type = lines.line_decoder(len(header.parts), header.counts)
    decoded: list[Any] = []
    results = map(line_decoder.decode, [raw if len(raw) < _LONG_BYTES else _without_rows(raw) for raw in batch])
    while len(decoded) < len(batch):
        try:
            decoded.extend(results)
        except DAMAGE:
            decoded.append(None)
    return decoded, iteration_type


def _without_rows(raw: bytes) -> bytes:
    """Even to skip a long detail's rows takes time. Any damage in them shows when they are read."""
    return found[0] + b"}" if (found := _DETAIL_START.match(raw)) and raw.endswith(b"]]}\n") else raw


def _matrix(structs: list[Any], width: int) -> Array:
    flat = itertools.chain.from_iterable(map(astuple, structs))
    return np.fromiter(flat, float, len(structs) * width).reshape(len(structs), width)


def decode_iterations(
    header: Header, phases: dict[int, str], values: list[Any], line_numbers: Array, damaged_lines: set[int]
) -> list[Iterations]:
    """The time of a part that we do not know counts as `other`. A part that the record lacks took no time."""
    names = [*lines.ITERATION_FIELDS, "parts", *header.counts]
    # The fixed columns come last, so that no name in a header can take their place.
    columns = dict(zip(names[::-1], _matrix(values, len(names)).T[::-1]))
    parts_us, known = np.full((len(values), len(header.parts)), np.nan), columns["parts"] == 0
    parts_us[known] = _matrix([each.parts for each in itertools.compress(values, known.tolist())], len(header.parts))
    recorded = dict(zip(header.parts, parts_us.T))
    columns.update({f"{part}_us": recorded.get(part, columns["parts"]) for part in schema.PARTS}, line=line_numbers)
    tables = []
    for number in (present := dict.fromkeys(columns["phase"].tolist())):
        rows = columns["phase"] == number if len(present) > 1 else slice(None)
        if number in phases:
            tables.append(Iterations.of(phases[number], {name: column[rows] for name, column in columns.items()}))
        else:
            damaged_lines.update(line_numbers[rows].tolist())
    return tables


@functools.lru_cache(maxsize=256)
def _group(raw: bytes) -> Group:
    """Every rank of a group lists all the others. Holding a copy for each would take the square of its size."""
    return Group(*astuple(json.decode(raw, type=lines.Group)))


@functools.lru_cache(maxsize=256)
def _schedule(raw: bytes) -> tuple[StepPlan, ...]:
    return tuple(StepPlan(*astuple(step)) for step in json.decode(raw, type=list[lines.StepPlan]))


_DEFAULTS: Any = tuple(Row._field_defaults.values())
_text = json.Decoder(str).decode
_stacks = json.Decoder(lines.Stacks).decode
_DEFINED: dict[str, Any] = {
    "phase": _text,
    "name": _text,
    "group": _group,
    "schedule": _schedule,
    "function": functools.lru_cache(maxsize=8192)(json.Decoder(tuple[str, str]).decode),
    "call": lambda raw: Call(*astuple(json.decode(raw, type=lines.Call))),
}


class Definitions:
    """The phases, names, groups and so on that one record has numbered so far."""

    def __init__(self) -> None:
        self._tables: dict[str, dict[Any, Any]] = {table: {None: None} for table in _DEFINED}
        self.phases: dict[int, str] = self._tables["phase"]

    def add(self, line: lines.Define) -> None:
        if line.of in self._tables:
            if len(self._tables[line.of]) > schema.MAX_DEFINED:
                raise Unreadable(f"it defines over {schema.MAX_DEFINED:,} {line.of}s")
            self._tables[line.of][line.id] = _DEFINED[line.of](bytes(line.value))

    def heartbeat(self, line: lines.Heartbeat) -> Heartbeat:
        groups, calls = self._tables["group"], self._tables["call"]
        operations = (
            Issued(groups[each.group], *astuple(each)[1:-1])._replace(calls=tuple(calls[at] for at in each.calls))
            for each in line.operations
        )
        return Heartbeat(*astuple(line))._replace(operations=tuple(operations))

    def first_call(self, line: lines.FirstCall) -> FirstCall:
        return FirstCall(self._tables["group"][line.group], self._tables["call"][line.call] or Call(schema.COLLECTIVE))

    def stacks(self, raw: bytes) -> Stacks:
        line, stacks = _stacks(raw), list[tuple[Frame, ...]]()
        for frame in line.frames:
            file, function = self._tables["function"][frame.function]
            outer = () if frame.parent is None else stacks[frame.parent][-_DEEPEST_STACK:]
            stacks.append((*outer, Frame(file, frame.line, function)))
        samples = [
            StackSample(
                () if each.frame is None else stacks[each.frame],
                self._tables["name"][each.part],
                schema.CAUSES[each.cause] if each.cause < len(schema.CAUSES) else schema.PYTHON,
                each.us * 1000,
                each.idle_us and min(each.idle_us, each.us) * 1000,
                each.cpu_us and each.cpu_us * 1000,
                min(each.loader_idle_us, each.us) * 1000,
                None if each.starved_in is None else self._tables["name"][each.starved_in],
            )
            for each in line.samples
        ]
        host_ns = {self._tables["name"][part]: us * 1000 for part, us in line.host}
        return Stacks(self.phases[line.p], line.i, line.whole, samples, host_ns)

    def detail(self, raw: bytes) -> Detail:
        decoder, kinds = lines.detail_decoder()
        line, rows = decoder.decode(raw), list[Row]()
        rest: tuple[Any, ...]
        _, names, groups, schedules, *_ = self._tables.values()
        for position, each in enumerate(line.rows):  # a large job has millions, so this avoids `Row`'s own constructor
            kind, cells = kinds[type(each)], astuple(each)
            if kind == schema.TRANSFER:
                rest = (
                    each.transfer,
                    groups[each.group],
                    each.sequence,
                    each.peer,
                    each.size_bytes,
                    names[each.payload],
                    None,
                    False,
                    schema.RING,
                    each.lane,
                    each.splits and Splits(each.splits.sent, each.splits.received, names[each.splits.module]),
                    names[each.site],
                )
            elif kind == schema.WAIT:
                rest = (each.transfer, *_DEFAULTS[1:])
            elif kind == schema.FORWARD:
                rest = (*_DEFAULTS[:4], each.kept_bytes, *_DEFAULTS[5:])
            elif kind == schema.RING:
                ring = schedules[each.schedule], bool(each.recomputed), names[each.method]
                rest = (*_DEFAULTS[:6], *ring, *_DEFAULTS[9:])
            else:
                rest = _DEFAULTS
            if (each.parent is not None and each.parent >= position) or (rest[0] or 0) > position:
                raise ValueError("a row refers to a later one")
            rows.append(tuple.__new__(Row, (kind, names[each.name]) + cells[1:7] + rest))  # noqa: RUF005
        if line.spans is not None:
            self._add_spans(rows, line.spans)
        return Detail(self.phases[line.p], line.i, rows, line.dropped, line.stream, own_ns=line.own_ns)

    def _add_spans(self, rows: list[Row], log: lines.Spans) -> None:
        inside: list[int] = []
        for name, at_ns in zip(log.names, (ns - log.origin for ns in log.at)):
            if at_ns < (rows[inside[-1]].host_start_ns if inside else 0):
                raise ValueError("a span's time goes back")
            if name >= 0:
                parent = inside[-1] if inside else None
                inside.append(len(rows))
                rows.append(Row(schema.SPAN, self._tables["name"][name], parent, None, at_ns, None, at_ns, None))
            elif name == schema.CLOSED:
                row = rows[inside[-1]]
                length_ns = at_ns - row.host_start_ns
                rows[inside.pop()] = row._replace(host_ns=length_ns, device_ns=length_ns)
            else:
                inside.pop()
