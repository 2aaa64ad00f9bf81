"""Turns a record's lines into bytes. Names, groups and schedules are written once, and then by number."""

from __future__ import annotations

from collections.abc import Hashable
from operator import itemgetter
from typing import Any, Callable

import msgspec

from rankprof import schema
from rankprof.schema import (
    Call,
    Collection,
    Compilation,
    Detail,
    End,
    Fact,
    FirstCall,
    Group,
    Header,
    Health,
    Heartbeat,
    HostMemory,
    Incident,
    Iteration,
    Line,
    Row,
    Save,
    SpanLog,
    Stacks,
    Steal,
    StepPlan,
    Summary,
)
from rankprof.text import encodable

MAX_NAMES = 20_000
MAX_NAME_LENGTH = 1000
MAX_SCHEDULES = 1000
OTHER_NAMES = "(other names)"

_KIND_NUMBERS = {kind: number for number, kind in enumerate(schema.KINDS)}
_CAUSE_NUMBERS = {cause: number for number, cause in enumerate(schema.CAUSES)}
_USUAL_PARTS = len(schema.USUAL_PARTS)
_FLOPS = schema.COUNTS.index("flops"), schema.COUNTS.index("hardware_flops")
_TYPES: dict[type, str] = {HostMemory: "host_memory"}  # any other line's type is the name of its class, in lower case


def _text(text: str) -> str:
    return encodable(text[:MAX_NAME_LENGTH])


def _short_float(value: float) -> float | int:
    rounded = float(f"{value:.7g}")
    return int(rounded) if rounded.is_integer() and rounded < 1e16 else rounded


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, dict):
        return {encodable(key): _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value


class Encoder:
    def __init__(self) -> None:
        self._numbers: dict[str, dict[Hashable, int]] = {
            table: {} for table in ("phase", "name", "group", "schedule", "function", "call")
        }
        self._groups: dict[str, tuple[Group, int]] = {}
        self._span_numbers: dict[Any, int] = {}  # of a recent iteration's spans, which mostly come again
        self._out: list[bytes] = []

    def encode(self, line: Line) -> bytes:
        """The line, after the definitions that it is the first to use."""
        if type(line) is tuple or type(line) is Iteration:
            encoded = self._iteration(line)
            if not self._out:
                return encoded
            self._out.append(encoded)
        else:
            self._put(self._fields(line))
        encoded = b"".join(self._out)
        self._out.clear()
        return encoded

    def _put(self, fields: dict[str, Any]) -> None:
        self._out.append(msgspec.json.encode(fields) + b"\n")

    def _fields(self, line: Line) -> dict[str, Any]:
        if isinstance(line, Detail):
            phase, rows = self._number("phase", line.phase, _text), [self._row(row) for row in line.rows]
            return {
                "type": "detail",
                "p": phase,
                "i": line.number,
                "dropped": line.dropped,
                "stream": line.stream,
                "own_ns": line.own_ns,
                "rows": rows,
                **({} if line.spans is None else {"spans": self._spans(line.spans)}),
            }
        if isinstance(line, Fact):
            return {"type": "define", "of": "fact", "id": line.key, "value": _plain(line.value)}
        if isinstance(line, Heartbeat):
            operations = [
                (self._group_number(each.group), *each[1:-1], list(map(self._call, each.calls)))
                for each in line.operations
            ]
            return {"type": "heartbeat", **_plain({**line._asdict(), "operations": operations})}
        if isinstance(line, Stacks):
            return self._stacks(line)
        if isinstance(line, FirstCall):
            return {"type": "first_call", "group": self._group_number(line.group), "call": self._call(line.call)}
        assert isinstance(line, (Header, Compilation, Health, HostMemory, Steal, Collection, Save, Incident, End))
        fields = _plain(line._asdict())
        if isinstance(line, Header):
            return {"type": "header", "format": schema.FORMAT, "version": schema.FORMAT_VERSION, **fields}
        return {"type": _TYPES.get(type(line)) or type(line).__name__.lower(), **fields}

    def _iteration(self, line: Summary) -> bytes:
        """One list, with microseconds where they will do and no trailing blanks, keeps the line within 250 bytes."""
        phase, number, at_ns, host_ns, device_ns, flags, peak, allocated, reserved, parts, *counts = line
        phases = self._numbers["phase"]
        phase = phases[phase] if phase in phases else self._number("phase", phase, _text)
        if parts is not None:
            parts = [ns // 1000 for ns in (parts if any(parts[_USUAL_PARTS:]) else parts[:_USUAL_PARTS])]
        for place in _FLOPS:
            counts[place] = counts[place] and _short_float(counts[place])
        while counts and counts[-1] is None:
            counts.pop()
        times = phase, number, flags, at_ns // 1000, host_ns, device_ns
        values = *times, peak, allocated, reserved, parts, *counts
        return msgspec.json.encode({"type": "iteration", "v": values}) + b"\n"

    def _spans(self, log: SpanLog) -> dict[str, Any]:
        names = log.items[::2]
        look_up = itemgetter(schema.CLOSED, *names)  # with one item, it would give no tuple
        try:
            numbers = look_up(self._span_numbers)
        except KeyError:
            distinct: dict[Any, None] = dict.fromkeys((schema.CLOSED, *names))
            self._span_numbers = {name: name if type(name) is int else self._name(name) for name in distinct}
            numbers = look_up(self._span_numbers)
        return {"names": numbers[1:], "origin": log.origin_ns, "at": log.items[1::2]}

    def _stacks(self, line: Stacks) -> dict[str, Any]:
        """Stacks share their outer frames, so the frames are written as a tree, and a sample names its innermost."""
        nodes: dict[tuple[int | None, int], int] = {}  # by the node's parent and the id of its frame
        innermost: dict[int, int | None] = {}  # by the id of the stack
        frames: list[tuple[int | None, int, int]] = []
        samples = []
        for stack, part, cause, *times_ns, starved_in in line.samples:
            if id(stack) not in innermost:
                node: int | None = None
                for frame in stack:
                    if (node, id(frame)) not in nodes:
                        nodes[node, id(frame)] = len(frames)
                        frames.append((node, self._function(frame.file, frame.function), frame.line))
                    node = nodes[node, id(frame)]
                innermost[id(stack)] = node
            times_us = [ns and ns // 1000 for ns in times_ns]
            rare = () if starved_in is None else (self._name(starved_in),)
            samples.append((innermost[id(stack)], self._name(part), _CAUSE_NUMBERS[cause], *times_us, *rare))
        place = {"p": self._number("phase", line.phase, _text), "i": line.number, "whole": line.whole}
        host_us = [(self._name(part), max(0, ns) // 1000) for part, ns in line.host_ns.items()]
        return {"type": "stacks", **place, "host": host_us, "frames": frames, "samples": samples}

    def _function(self, file: str, name: str) -> int:
        known = self._numbers["function"]
        key = (file, name) if (file, name) in known or len(known) < MAX_NAMES else ("<unknown>", OTHER_NAMES)
        return self._number("function", key, lambda texts: list(map(_text, texts)))

    def _call(self, call: Call | None) -> int | None:
        known = self._numbers["call"]
        return (
            None
            if call is None or (len(known) >= MAX_NAMES and call not in known)
            else self._number("call", call, _plain)
        )

    def _row(self, row: Row) -> list[Any]:
        cells: list[Any] = [_KIND_NUMBERS[row.kind], self._name(row.name), *row[2:8]]
        if row.kind == schema.WAIT:
            cells.append(row.transfer)
        elif row.kind == schema.FORWARD:
            cells.append(row.size_bytes)
        elif row.kind == schema.TRANSFER:
            group = None if row.group is None else self._group_number(row.group)
            payload = None if row.payload is None else self._name(row.payload)
            cells += row.transfer, group, row.sequence, row.peer, row.size_bytes, payload, row.lane
            cells.append(row.splits and (*row.splits[:2], row.splits.module and self._name(row.splits.module)))
            cells += () if row.site is None else (self._name(row.site),)
        elif row.kind == schema.RING:
            cells += self._schedule(row.schedule), int(row.recomputed), self._name(row.method)
        return cells

    def _name(self, name: str) -> int:
        names = self._numbers["name"]
        return self._number("name", name if name in names or len(names) < MAX_NAMES else OTHER_NAMES, _text)

    def _schedule(self, schedule: tuple[StepPlan, ...] | None) -> int | None:
        known = self._numbers["schedule"]
        if schedule is None or (len(known) >= MAX_SCHEDULES and schedule not in known):
            return None
        return self._number("schedule", schedule, _plain)

    def _group_number(self, group: Group) -> int:
        # Hashing a group goes through all its ranks.
        known = self._groups.get(group.name)
        if known is None or known[0] is not group:
            known = self._groups[group.name] = group, self._number("group", group, _group)
        return known[1]

    def _number(self, table: str, key: Hashable, value: Callable[[Any], Any]) -> int:
        numbers = self._numbers[table]
        number = numbers.get(key)
        if number is None:
            number = numbers[key] = len(numbers)
            self._put({"type": "define", "of": table, "id": number, "value": value(key)})
        return number


def _group(group: Group) -> dict[str, Any]:
    return {"name": _text(group.name), "ranks": group.ranks}
