"""A rank's iteration lines as columns. A long run has millions, so they are decoded many at a time."""

from __future__ import annotations

import bisect
import re
from array import array
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any

import orjson

from rankprof.schema import COUNTS, PARTS, UNTIMED, Header, Iteration

UNKNOWN = -1
PREFIX = b'{"type":"iteration","v":['
MEMORY = ("peak_bytes", "allocated_bytes", "reserved_bytes")
# The columns of whole numbers, in a line's order. Parts are in microseconds.
_WHOLE = ("number", "flags", "at_us", "host_ns", "device_ns", *MEMORY, *PARTS, "tokens", *COUNTS[2:])
_FLOPS = 1 + _WHOLE.index("tokens") + 1  # its place in a line, which begins with the phase
_NO_PARTS = b"[" + b",".join([b"null"] * len(PARTS)) + b"]"


class Columns:
    """One phase's iterations, in the order of their lines."""

    def __init__(self) -> None:
        self._arrays: dict[str, array[int]] = {name: array("q") for name in (*_WHOLE, "line")}
        self.flops: array[float] = array("d")

    def __getitem__(self, name: str) -> array[int]:
        return self._arrays[name]

    def __len__(self) -> int:
        return len(self.flops)

    def extend(self, whole: list[array[int]], flops: array[float]) -> None:
        for column, more in zip(self._arrays.values(), whole):
            column.extend(more)
        self.flops.extend(flops)

    def keep_last(self, count: int) -> None:
        for column in self._arrays.values():
            del column[:-count]
        del self.flops[:-count]

    def flag(self, first: int, last: int, flag: int) -> None:
        numbers, flags = self["number"], self["flags"]
        for index in range(bisect.bisect_left(numbers, first), bisect.bisect_right(numbers, last)):
            flags[index] |= flag

    def timed(self) -> list[bool]:
        """Which count in timings."""
        return [not flags & UNTIMED and ns >= 0 for flags, ns in zip(self["flags"], self["device_ns"])]

    def of_timed(self, name: str) -> list[int]:
        return list(compress(self[name], self.timed()))

    def iteration(self, phase: str, index: int) -> Iteration:
        number, flags, at_us, host_ns, *rest = (self._arrays[name][index] for name in _WHOLE)
        known: list[Any] = [None if value < 0 else value for value in rest]
        parts_ns = None if rest[4] < 0 else tuple(us * 1000 for us in rest[4 : 4 + len(PARTS)])
        tokens, *counts = known[4 + len(PARTS) :]
        flops = None if self.flops[index] < 0 else self.flops[index]
        return Iteration._make(
            (phase, number, at_us * 1000, host_ns, known[0], flags, *known[1:4], parts_ns, tokens, flops, *counts)
        )


class Summaries:
    def __init__(self, header: Header) -> None:
        self.phases: dict[str, Columns] = {}
        count = len(header.counts)
        self._is_regular = header.parts == PARTS and count >= 2 and header.counts == COUNTS[:count]
        self._width = _FLOPS - 1 + count
        self._shape = b"[" + b"," * 9 + b"[" + b"," * (len(PARTS) - 1) + b"]" + b"," * count + b"]}\n"
        self._unknown_parts = re.compile(rb"null((?:,[^,\[\]]*){%d}\]\}\n)" % count)

    def add(self, line_number: int, each: Iteration) -> None:
        parts_us = [None] * len(PARTS) if each.parts_ns is None else [ns // 1000 for ns in each.parts_ns]
        values = (
            each.number,
            each.flags,
            each.at_ns // 1000,
            *each[3:5],
            *each[6:9],
            *parts_us,
            each.tokens,
            *each[12:],
        )
        whole = [array("q", [UNKNOWN if value is None else value]) for value in (*values, line_number)]
        self._columns(each.phase).extend(whole, array("d", [UNKNOWN if each.flops is None else each.flops]))

    def add_regular(self, line_numbers: list[int], raw: list[bytes], phases: dict[int, str]) -> bool:
        """Takes lines that start with `PREFIX`. If any is not just as our writer makes them, it takes none."""
        if not self._is_regular:
            return False
        text = b"".join(raw).replace(PREFIX, b"[")
        if text.count(b"[") != 2 * len(raw):
            text = self._unknown_parts.sub(_NO_PARTS + rb"\1", text)
        if text.translate(None, b"0123456789.e+nul") != self._shape * len(raw):
            return False
        try:
            numbers = text.translate(None, b"[]}").replace(b"\n", b",").replace(b"null", b"-1")
            flat = orjson.loads(b"[" + numbers[:-1] + b"]")
            flops = array("d", flat[_FLOPS :: self._width])
            phase_of, *whole = (
                array("q", flat[place :: self._width]) for place in range(self._width) if place != _FLOPS
            )
        except (ValueError, TypeError, OverflowError):
            return False
        present = dict.fromkeys(phase_of)
        if not present.keys() <= phases.keys() or min(map(min, whole[:4])) < 0:
            return False
        whole += [array("q", [UNKNOWN]) * len(raw)] * (len(_WHOLE) - len(whole))  # an older record has fewer counts
        whole.append(array("q", line_numbers))
        for phase in present:
            if len(present) == 1:
                self._columns(phases[phase]).extend(whole, flops)
            else:
                own = [each == phase for each in phase_of]
                chosen = [array("q", compress(column, own)) for column in whole]
                self._columns(phases[phase]).extend(chosen, array("d", compress(flops, own)))
        return True

    def _columns(self, phase: str) -> Columns:
        if phase not in self.phases:
            self.phases[phase] = Columns()
        return self.phases[phase]

    def column(self, name: str) -> Iterator[int]:
        """Over all phases."""
        return chain.from_iterable(columns[name] for columns in self.phases.values())

    def __iter__(self) -> Iterator[Iteration]:
        """In the order of their lines."""
        places = (
            (line, phase, index) for phase, columns in self.phases.items() for index, line in enumerate(columns["line"])
        )
        return (self.phases[phase].iteration(phase, index) for _, phase, index in sorted(places))

    @property
    def last(self) -> Iteration | None:
        phase = max(self.phases, key=lambda phase: self.phases[phase]["line"][-1], default=None)
        return None if phase is None else self.phases[phase].iteration(phase, -1)
