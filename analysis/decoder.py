"""Turns a record's bytes back into lines. Types and fields that it does not know are skipped."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

import orjson

from rankprof import schema
from rankprof.schema import (
    Detail,
    End,
    Fact,
    Group,
    Header,
    Health,
    Heartbeat,
    Incident,
    Issued,
    Iteration,
    Line,
    Row,
    StepPlan,
)

T = TypeVar("T")

UNKNOWN_KIND = "unknown"
_FORMAT_1_PARTS = ("data", "forward", "backward", "recompute", "optimizer", "checkpoint", "gc", "graph")
_GROUP = b'{"type":"define","of":"group",'


class RecordError(ValueError):
    """Input that cannot be read. Its message is one line, and names the file."""


class Malformed(Exception):
    pass


class PastLimit(Exception):
    """No writer of ours goes so far. The rest of the file is not read."""


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(schema.MAX_NESTING):
        inner = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [item for items in inner for item in items]):
            return
    raise PastLimit(f"a value is nested over {schema.MAX_NESTING} deep")


def _is(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise Malformed
    return value


def _maybe(kind: type[T], value: Any) -> T | None:
    return None if value is None else _is(kind, value)


def _size(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise Malformed
    return value


def _signed(value: Any) -> int:
    if type(value) is not int or not -(1 << 63) <= value < 1 << 63:
        raise Malformed
    return value


def _maybe_size(value: Any) -> int | None:
    return None if value is None else _size(value)


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(_is(str, text) for text in _is(list, value))


def _index(value: Any, limit: int) -> int | None:
    if value is not None and _size(value) >= limit:
        raise Malformed
    return _maybe(int, value)


def decode_header(raw: bytes, path: object) -> Header:
    if not raw:
        raise RecordError(f"{path} is empty")
    try:
        fields = orjson.loads(raw)
    except orjson.JSONDecodeError:
        if raw.startswith(b'{"type":"header"'):
            raise RecordError(f"{path} has a damaged header") from None
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != schema.FORMAT:
        raise RecordError(f"{path} is not a rankprof record")
    try:
        version = _is(int, fields["version"])
        if version > schema.FORMAT_VERSION:
            raise RecordError(
                f"{path} has format version {version}, and this rankprof reads up to {schema.FORMAT_VERSION}; "
                "upgrade rankprof"
            )
        kinds = str, int, int, str, int, str, dict, dict, int
        values: list[Any] = [_is(kind, fields[name]) for kind, name in zip(kinds, Header._fields)]
        if version == 1:
            header = Header(*values)._replace(parts=_FORMAT_1_PARTS, counts=("tokens", "flops"))
        else:
            values += _maybe(str, fields["script"]), _texts(fields["parts"]), _texts(fields["counts"])
            header = Header(*values)
        _check_nesting(fields)
        if header.world_size > schema.MAX_RANKS:
            raise RecordError(f"{path} is of a run with over {schema.MAX_RANKS:,} ranks")
        if not 0 <= header.rank < header.world_size:
            raise Malformed
    except (KeyError, Malformed, PastLimit):
        raise RecordError(f"{path} has a damaged header") from None
    return header


class Decoder:
    """For the lines after the header, in order."""

    def __init__(self, header: Header) -> None:
        self._parts, self._counts = header.parts, header.counts
        self._tables: dict[str, dict[int, Any]] = {"phase": {}, "name": {}, "group": {}, "schedule": {}}

    def decode(self, raw: bytes) -> Line | None:
        """None for a line that only defines something, or is of an unknown type. Raises `Malformed`."""
        try:
            if raw.startswith(_GROUP):
                self._remember("group", *_shared_group(raw))
                return None
            fields = orjson.loads(raw)
            decode = _DECODERS.get(_is(str, fields["type"]))
            return None if decode is None else decode(self, fields)
        except (ValueError, LookupError, TypeError):
            raise Malformed from None

    @property
    def phases(self) -> dict[int, str]:
        return self._tables["phase"]

    def _look_up(self, table: str, number: Any) -> Any:
        return None if number is None else self._tables[table][number]

    def _define(self, fields: dict[str, Any]) -> Line | None:
        table, value = fields["of"], fields["value"]
        if table == "fact":
            _check_nesting(value)
            return Fact(_is(str, fields["id"]), value)
        if table == "group":
            value = _group(value)
        elif table == "schedule":
            value = tuple(map(step_plan, _is(list, value)))
        elif table in self._tables:
            _is(str, value)
        else:
            return None
        self._remember(table, _size(fields["id"]), value)
        return None

    def _remember(self, table: str, number: int, value: Any) -> None:
        if len(self._tables[table]) >= schema.MAX_DEFINED:
            raise PastLimit(f"it defines over {schema.MAX_DEFINED:,} {table}s")
        self._tables[table][number] = value

    def _iteration(self, fields: dict[str, Any]) -> Line:
        """The time of a part that we do not know counts as `other`. A part that the record lacks took no time."""
        phase, number, flags, at_us, host_ns, device_ns, *memory, parts_us = fields["v"][:10]
        counts = dict(zip(self._counts, fields["v"][10:]))
        flops = counts.get("flops")
        if len(memory) != 3 or len(fields["v"]) < 10 + len(self._counts):
            raise Malformed
        if not (flops is None or (type(flops) in (int, float) and flops >= 0)):
            raise Malformed
        if parts_us is not None and len(_is(list, parts_us)) < len(self._parts):
            raise Malformed
        by_part = dict(zip(self._parts, parts_us or ()))
        return Iteration(
            self._tables["phase"][phase],
            _size(number),
            _size(at_us) * 1000,
            _size(host_ns),
            _maybe_size(device_ns),
            _size(flags),
            _maybe_size(memory[0]),
            _maybe_size(memory[1]),
            _maybe_size(memory[2]),
            None if parts_us is None else tuple(_size(by_part.get(part, 0)) * 1000 for part in schema.PARTS),
            _maybe_size(counts.get("tokens")),
            flops,
            *(_maybe_size(counts.get(name)) for name in schema.COUNTS[2:]),
        )

    def _detail(self, fields: dict[str, Any]) -> Line:
        rows = [self._row(cells, position) for position, cells in enumerate(_is(list, fields["rows"]))]
        if "spans" in fields:
            self._add_spans(rows, fields["spans"])
        phase = self._tables["phase"][fields["p"]]
        return Detail(phase, _size(fields["i"]), rows, _size(fields["dropped"]), _maybe(int, fields["stream"]))

    def _add_spans(self, rows: list[Row], log: dict[str, Any]) -> None:
        inside: list[int] = []
        for name, at_ns in zip(_is(list, log["names"]), (ns - log["origin"] for ns in _is(list, log["at"]))):
            if _is(int, name) >= 0:
                parent = inside[-1] if inside else None
                inside.append(len(rows))
                rows.append(Row(schema.SPAN, self._tables["name"][name], parent, None, _size(at_ns), None, at_ns, None))
            elif name == schema.CLOSED:
                row = rows[inside[-1]]
                length_ns = _size(at_ns - row.host_start_ns)
                rows[inside.pop()] = row._replace(host_ns=length_ns, device_ns=length_ns)
            else:
                inside.pop()

    def _row(self, cells: list[Any], position: int) -> Row:
        kind = schema.KINDS[cells[0]] if _size(cells[0]) < len(schema.KINDS) else UNKNOWN_KIND
        row = Row(
            kind,
            self._tables["name"][cells[1]],
            _index(cells[2], position),
            _maybe(int, cells[3]),
            _signed(cells[4]),
            _maybe_size(cells[5]),
            None if cells[6] is None else _signed(cells[6]),
            _maybe_size(cells[7]),
        )
        if kind == schema.WAIT:
            return row._replace(transfer=_index(cells[8], position))
        if kind == schema.FORWARD:
            return row._replace(size_bytes=_maybe(int, cells[8]))
        if kind == schema.TRANSFER:
            return row._replace(
                transfer=_index(cells[8], position + 1),
                group=self._look_up("group", cells[9]),
                sequence=_maybe_size(cells[10]),
                peer=_maybe_size(cells[11]),
                size_bytes=_maybe_size(cells[12]),
                payload=self._look_up("name", cells[13]),
                lane=_maybe_size(cells[14]) if len(cells) > 14 else None,
            )
        if kind == schema.RING:
            schedule, method = self._look_up("schedule", cells[8]), self._tables["name"][cells[10]]
            return row._replace(schedule=schedule, recomputed=bool(cells[9]), method=method)
        return row

    def _heartbeat(self, fields: dict[str, Any]) -> Line:
        return Heartbeat(
            _is(int, fields["at_ns"]),
            _size(fields["idle_ns"]),
            list(_texts(fields["open"])),
            _maybe(str, fields.get("phase")),
            _maybe_size(fields.get("number")),
            _maybe(str, fields.get("part")),
            tuple(
                Issued(self._tables["group"][group], _is(str, kind), _maybe_size(peer), _size(total), _texts(latest))
                for group, kind, peer, total, latest, *_ in fields.get("operations", [])
            ),
            _texts(fields.get("stack", [])),
        )

    def _health(self, fields: dict[str, Any]) -> Line:
        readings: list[Any] = [fields.get(name) for name in Health._fields[1:-1]]
        if any(each is not None and type(each) not in (int, float) for each in readings):
            raise Malformed
        return Health(_is(int, fields["at_ns"]), *readings)._replace(throttled_by=_texts(fields["throttled_by"]))

    def _incident(self, fields: dict[str, Any]) -> Line:
        return Incident(_is(int, fields["at_ns"]), _is(str, fields["kind"]), _is(str, fields["message"]))

    def _end(self, fields: dict[str, Any]) -> Line:
        return End(_is(int, fields["at_ns"]), _is(str, fields["status"]), _maybe_size(fields["peak_bytes"]))


_DECODERS = {
    "define": Decoder._define,
    "iteration": Decoder._iteration,
    "detail": Decoder._detail,
    "heartbeat": Decoder._heartbeat,
    "health": Decoder._health,
    "incident": Decoder._incident,
    "end": Decoder._end,
}


def _group(value: Any) -> Group:
    return Group(_is(str, value["name"]), tuple(map(_size, value["ranks"])))


@functools.lru_cache(maxsize=256)
def _shared_group(raw: bytes) -> tuple[int, Group]:
    """Every rank of a group lists all the others. Holding a copy for each would take the square of its size."""
    fields = orjson.loads(raw)
    return _size(fields["id"]), _group(fields["value"])


def step_plan(value: Any) -> StepPlan:
    communication, computation, parts = value[:3]
    sent = tuple((_is(str, payload), _size(count)) for payload, count in communication)
    if computation is None or parts is None:
        return StepPlan(sent, None, None)
    return StepPlan(
        sent,
        tuple((_is(int, query), _is(int, key_value)) for query, key_value in computation),
        tuple((tuple(_is(str, payload) for payload in payloads), _size(blocks)) for payloads, blocks in parts),
    )
