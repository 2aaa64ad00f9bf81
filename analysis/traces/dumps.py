"""Reads one rank's dump from PyTorch's Flight Recorder, as a pickle or as JSON."""

from __future__ import annotations

import io
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Optional, Union

import msgspec

from rankprof.analysis.traces.model import TraceError, whole_number
from rankprof.analysis.traces.unpacking import whole
from rankprof.schema import Frame

MOST_DUMP_BYTES = 256 << 20
_RANK = re.compile(r"rank[-_]?(\d{1,7})(?!\d)|(?<!\d)(\d{1,7})(?:\.[A-Za-z]+)*$")
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,7})")


class _Frame(msgspec.Struct):
    filename: str = ""
    line: int = 0
    name: str = ""


class _Entry(msgspec.Struct):
    profiling_name: str = ""
    process_group: Union[tuple[str, ...], str] = ()
    pg_id: Optional[int] = None
    collective_seq_id: Optional[int] = None
    seq_id: int = 0  # its name before PyTorch 2.4
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    frames: list[_Frame] = []


class _Config(msgspec.Struct):
    desc: str = ""
    ranks: Union[str, list[int]] = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: int = -1


class _File(msgspec.Struct):
    entries: list[_Entry] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[str, _Status] = {}


class Operation(NamedTuple):
    group: str
    sequence: int | None  # None for a send or a receive
    name: str
    peer: int | None  # its place in the group
    is_done: bool
    location: Frame | None


class Group(NamedTuple):
    description: str
    ranks: tuple[int, ...]


class Dump(NamedTuple):
    rank: int
    operations: list[Operation]  # oldest first. Some dumps have only those that had not finished
    groups: dict[str, Group]
    issued: dict[str, int]  # by group, the number of the rank's last operation


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(
            f"it asks for {module[:40]}.{name[:40]}, and rankprof never runs code from a pickle"
        )


def read_dump(path: Path) -> Dump:
    try:
        raw = whole(path, MOST_DUMP_BYTES).removeprefix(b"\xef\xbb\xbf")
        content: Any = _PlainUnpickler(io.BytesIO(raw)).load() if raw[:1] == b"\x80" else msgspec.json.decode(raw)
        content = {"entries": content} if isinstance(content, list) and content else content
        if not isinstance(content, dict) or not content.keys() & {"entries", "pg_config", "pg_status"}:
            raise ValueError("it has no entries and no process groups")
        file = msgspec.convert(content, _File, strict=False)
    except OSError as error:
        raise TraceError(f"{path} cannot be read: {error.strerror}") from None
    except TraceError:
        raise
    except Exception as error:  # noqa: BLE001 - a damaged pickle can raise nearly anything
        cause = str(error)[:200] or type(error).__name__
        raise TraceError(f"{path} is not a whole Flight Recorder dump: {cause}") from None
    if (named := _RANK.search(path.name)) is None:
        raise TraceError(f"{path} does not end in its rank's number, and a dump has its rank nowhere else")
    groups = {name: Group(each.desc, _ranks(each.ranks)) for name, each in file.pg_config.items()}
    operations = list(map(_operation, file.entries))
    for entry, operation in zip(file.entries, operations):
        described = entry.process_group[1:2] if isinstance(entry.process_group, tuple) else ()
        groups.setdefault(operation.group, Group("".join(described), ()))
    return Dump(int(named[1] or named[2]), operations, groups, _issued(file, operations))


def _ranks(listed: str | list[int]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,7}", listed)) if isinstance(listed, str) else listed)


def _operation(entry: _Entry) -> Operation:
    backend, _, name = entry.profiling_name.rpartition(":")
    given = entry.process_group
    group = (given if isinstance(given, str) else "".join(given[:1])) or str(entry.pg_id or 0)
    transfer = _TRANSFER.match(name)
    sequence = entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id
    own = (each for each in entry.frames if each.filename.endswith(".py") and "/torch/" not in each.filename)
    return Operation(
        group,
        None if entry.is_p2p or name.startswith(("send", "recv")) else sequence,
        transfer[1] if transfer else name.strip("_")[:80],
        int(transfer[2]) if transfer else None,
        entry.state == "completed" or (entry.retired and backend == "gloo"),  # Gloo has no events to tell the state
        next((Frame(each.filename, each.line, each.name) for each in own), None),
    )


def _issued(file: _File, operations: list[Operation]) -> dict[str, int]:
    """The counters go by ids that differ among ranks. Ids and numbered names both rise as groups are made."""
    ids, names = (
        sorted((each for each in keys if whole_number(each) is not None), key=int)
        for keys in (file.pg_status, file.pg_config)
    )
    seen = {str(entry.pg_id): each.group for entry, each in zip(file.entries, operations)}
    paired = dict(zip(ids, names)) if len(file.pg_status) == len(ids) == len(names) == len(file.pg_config) else {}
    if any(paired.get(key, name) != name for key, name in seen.items()):
        paired = {}
    known = {**paired, **seen}
    return {known[key]: each.last_enqueued_collective for key, each in file.pg_status.items() if key in known}
