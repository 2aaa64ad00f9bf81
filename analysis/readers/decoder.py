"""Turns decoded lines into the schema's values and into tables, by looking up the names that they give by number."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import msgspec
import numpy as np
from msgspec import json
from msgspec.structs import astuple

from rankprof import schema
from rankprof.analysis.readers import lines
from rankprof.analysis.tables.iterations import PART_COLUMNS, Iterations
from rankprof.schema import Detail, Group, Header, Heartbeat, Issued, Row, StepPlan

DAMAGE = (ValueError, LookupError, RecursionError, msgspec.DecodeError)  # what a damaged line raises
HEADER_START = b'{"type":"header"'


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


def decode_iterations(header: Header, phase: str, values: list[Any], line_numbers: list[int]) -> Iterations:
    """The time of a part that we do not know counts as `other`. A part that the record lacks took no time."""
    names = [*lines.ITERATION_FIELDS, "has_parts", *header.counts, *(f"{part}_us" for part in header.parts)]
    flat: list[Any] = []
    no_parts, parts_at = (None,) * len(header.parts), names.index("has_parts")
    for each in values:
        flat += astuple(each)
        flat += no_parts if each.parts is None else astuple(each.parts)
    flat[parts_at :: len(names)] = [None if each.parts is None else 0.0 for each in values]
    columns = np.fromiter(flat, float, len(flat)).reshape(len(values), -1).T
    absent = dict.fromkeys(PART_COLUMNS, columns[parts_at])
    # The fixed columns come last, so that no name in a header can take their place.
    return Iterations.of(phase, {**absent, **dict(zip(names[::-1], columns[::-1])), "line": line_numbers})


@functools.lru_cache(maxsize=256)
def _group(raw: bytes) -> Group:
    """Every rank of a group lists all the others. Holding a copy for each would take the square of its size."""
    return Group(*astuple(json.decode(raw, type=lines.Group)))


@functools.lru_cache(maxsize=256)
def _schedule(raw: bytes) -> tuple[StepPlan, ...]:
    return tuple(StepPlan(*astuple(step)) for step in json.decode(raw, type=list[lines.StepPlan]))


_text = json.Decoder(str).decode
_DEFINED: dict[str, Any] = {"phase": _text, "name": _text, "group": _group, "schedule": _schedule}


class Definitions:
    """The phases, names, groups and schedules that one record has numbered so far."""

    def __init__(self) -> None:
        self._tables: dict[str, dict[Any, Any]] = {table: {None: None} for table in _DEFINED}
        self.phases: dict[int, str] = self._tables["phase"]

    def add(self, line: lines.Define) -> None:
        if line.of in self._tables:
            if len(self._tables[line.of]) > schema.MAX_DEFINED:
                raise Unreadable(f"it defines over {schema.MAX_DEFINED:,} {line.of}s")
            self._tables[line.of][line.id] = _DEFINED[line.of](bytes(line.value))

    def heartbeat(self, line: lines.Heartbeat) -> Heartbeat:
        operations = (Issued(self._tables["group"][each.group], *astuple(each)[1:]) for each in line.operations)
        return Heartbeat(*astuple(line))._replace(operations=tuple(operations))

    def detail(self, raw: bytes) -> Detail:
        decoder, kinds = lines.detail_decoder()
        line, rows = decoder.decode(raw), list[Row]()
        _, names, groups, schedules = self._tables.values()
        for position, each in enumerate(line.rows):
            kind, cells = kinds[type(each)], astuple(each)
            if kind == schema.TRANSFER:
                cells = (
                    *cells[:8],
                    groups[each.group],
                    *cells[9:12],
                    names[each.payload],
                    None,
                    False,
                    schema.RING,
                    each.lane,
                )
            elif kind == schema.FORWARD:
                cells = *cells[:7], None, None, None, None, each.kept_bytes
            elif kind == schema.RING:
                cells = *cells[:7], *[None] * 6, schedules[each.schedule], bool(each.recomputed), names[each.method]
            row = Row(kind, names[each.name], *cells[1:])
            if (row.parent is not None and row.parent >= position) or (row.transfer or 0) > position:
                raise ValueError("a row refers to a later one")
            rows.append(row)
        if line.spans is not None:
            self._add_spans(rows, line.spans)
        return Detail(self.phases[line.p], line.i, rows, line.dropped, line.stream)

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
