"""Decodes a file in Chrome's trace event format a piece at a time, so that its size does not matter."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Optional, Union

import msgspec

from rankprof.analysis.traces.model import TraceError
from rankprof.analysis.traces.unpacking import pieces

_MOST_HELD_BYTES = 64 << 20  # before the events, after them, or in one of them
_LONGEST_EVENT = 1 << 20  # what does not decode this far from a piece's end is damaged, and not just incomplete
_MOST_DAMAGED = 10_000
_START = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(rb'\}\s*,\s*(?=\{\s*")')
_NEXT_EVENT = re.compile(r'(?<=\})\s*,\s*(?=\{\s*")')
_HEADER_KEY = re.compile(r'"(distributedInfo|baseTimeNanoseconds)"\s*:\s*')
_SEPARATOR = re.compile(r"[\s,]*")
# Some versions of Kineto write these, which are not JSON.
_NOT_A_VALUE = re.compile(r'(?<=":) ?(?:-?(?:inf|nan))?(?=,\s*"|\s*\})')
_ABSENT = msgspec.Raw(b"null")
_ARGUMENT_NAMES = {
    "dims": "Input Dims",
    "old_dims": "Input dims",
    "types": "Input type",
    "collective": "Collective name",
    "elements_in": "In msg nelems",
    "elements_out": "Out msg nelems",
    "group": "Process Group Name",
    "group_size": "Group size",
    "allocated": "Total Allocated",
    "device_type": "Device Type",
    "task_type": "Task Type",
}


class Arguments(msgspec.Struct, rename=_ARGUMENT_NAMES, gc=False, frozen=True):
    correlation: Any = None
    dims: msgspec.Raw = _ABSENT  # few operators' shapes are needed, so they are decoded later
    old_dims: msgspec.Raw = _ABSENT
    types: msgspec.Raw = _ABSENT
    collective: Any = None
    elements_in: Any = None
    elements_out: Any = None
    dtype: Any = None
    group: Any = None
    group_size: Any = None
    allocated: Any = None
    device_type: Any = None
    task_type: Any = None  # these four are Ascend's
    count: Any = None
    data_type: Any = None
    rank_size: Any = None


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: Optional[str] = None
    name: str = ""
    pid: Union[int, str, None] = None
    tid: Union[int, str, None] = None
    ts: Union[float, str, None] = None
    dur: Union[float, str, None] = None
    id: Union[int, str, None] = None
    args: Optional[Arguments] = None


_MANY, _ONE = msgspec.json.Decoder(list[Event]), msgspec.json.Decoder(Event)
_LENIENT = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
_UNDECODABLE = ValueError, msgspec.DecodeError, RecursionError


class ChromeFile:
    """The attributes are complete once `batches` has ended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header: dict[str, Any] = {}  # what we need of the keys beside the events
        self.damaged = 0  # events that could not be decoded
        self.is_whole = False

    def batches(self) -> Iterator[list[Event]]:
        held, has_begun = b"", False
        for piece in pieces(self.path):
            held += piece
            if not has_begun and (start := _START.search(held)):
                self._add_to_header(held[: start.start()].decode(errors="replace"))
                held, has_begun = held[start.end() :], True
            if has_begun and not self.is_whole:
                events, held = self._decode(held)
                yield events
            if len(held) > _MOST_HELD_BYTES:
                raise TraceError(f"{self.path} goes on past the limit of {_MOST_HELD_BYTES >> 20} MiB with no event")
        if not has_begun:
            raise TraceError(f"{self.path} ends before its list of events: it is truncated, or is not a trace")
        if not self.is_whole:
            events, held = self._salvage(held, is_last=True)
            yield events
        if self.is_whole:
            self._add_to_header(held.decode(errors="replace"))

    def _add_to_header(self, text: str) -> None:
        """Each key is decoded alone, as others hold log lines that are not always valid JSON."""
        for key in _HEADER_KEY.finditer(text):
            with contextlib.suppress(*_UNDECODABLE):
                self.header[key[1]] = _LENIENT.raw_decode(text, key.end())[0]

    def _decode(self, held: bytes) -> tuple[list[Event], bytes]:
        """Returns the events up to the last boundary, and the rest. A cut inside an event would not decode."""
        cuts = list(_BETWEEN.finditer(held, max(0, len(held) - 8192))) or list(_BETWEEN.finditer(held))
        for cut in cuts[:-3:-1]:
            with contextlib.suppress(*_UNDECODABLE):
                return _MANY.decode(b"[%b]" % held[: cut.start() + 1]), held[cut.end() :]
        if not cuts:
            return [], held
        events, rest = self._salvage(held[: cuts[-1].end()], is_last=False)
        return events, rest + held[cuts[-1].end() :]

    def _salvage(self, held: bytes, is_last: bool) -> tuple[list[Event], bytes]:
        """The slow way, an event at a time. It finds the list's end, and steps over damage."""
        text, at, events = _NOT_A_VALUE.sub("null", held.decode(errors="replace")), 0, list[Event]()
        while (gap := _SEPARATOR.match(text, at)) and (at := gap.end()) < len(text):
            if text[at] == "]":
                self.is_whole, at = True, at + 1
                break
            try:
                value, at = _LENIENT.raw_decode(text, at)
            except _UNDECODABLE:
                following = _NEXT_EVENT.search(text, at)
                if following is None or (not is_last and len(text) - at < _LONGEST_EVENT):
                    break
                value, at = None, following.end()
            try:
                events.append(_ONE.decode(msgspec.json.encode(value)))
            except _UNDECODABLE:
                self.damaged += 1
                if self.damaged > _MOST_DAMAGED:
                    raise TraceError(f"{self.path} is damaged: over {_MOST_DAMAGED} events cannot be decoded") from None
        return events, text[at:].encode()
