"""Reads one rank's dump from PyTorch's Flight Recorder, as a pickle or as JSON."""

from __future__ import annotations

import io
import itertools
import pickle
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Optional, Union

import msgspec

from rankprof.analysis.tables.frames import is_torch_file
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
    p2p_seq_id: Optional[int] = None
    record_id: Optional[int] = None
    timeout_ms: Optional[int] = None
    state: str = ""
    retired: bool = False
    is_p2p: bool = False
    frames: list[_Frame] = []

    @property
    def group(self) -> str:
        given = self.process_group
        return (given if isinstance(given, str) else "".join(given[:1])) or str(self.pg_id or 0)

    @property
    def sequence(self) -> int:
        return self.seq_id if self.collective_seq_id is None else self.collective_seq_id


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
    is_batched: bool  # it was issued with others, as by `batch_isend_irecv`
    may_be_done: bool  # if it was batched: the entry that would tell its state is not in the dump
    has_started: bool  # on the device. Only a job with TORCH_NCCL_ENABLE_TIMING=1 records that
    location: Frame | None
    timeout_ms: int | None


class Group(NamedTuple):
    description: str
    ranks: tuple[int, ...]


class Dump(NamedTuple):
    rank: int
    operations: list[Operation]  # oldest first. Some dumps have only those that had not finished
    groups: dict[str, Group]
    issued: dict[str, int]  # by group, the number of the rank's last operation
    has_unmarked_restart: bool  # its process made its groups again, and no counter tells the old entries from the new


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
    entries = _since_restart(file)
    for entry in entries:
        described = entry.process_group[1:2] if isinstance(entry.process_group, tuple) else ()
        groups.setdefault(entry.group, Group("".join(described), ()))
    last_id, count = max((each.pg_id or 0 for each in file.entries), default=0), len(file.pg_config)
    # Finished entries show which id a group has now, and `_since_restart` goes by that.
    has_finished = any(each.state == "completed" for each in file.entries)
    is_unmarked = not file.pg_status and not has_finished and 0 < count <= last_id
    return Dump(int(named[1] or named[2]), _operations(entries), groups, _issued(file, entries), is_unmarked)


def _numbered(keys: Iterable[str]) -> list[str]:
    return sorted((each for each in keys if whole_number(each) is not None), key=int)


def _since_restart(file: _File) -> list[_Entry]:
    """A job that restarts in the same process makes its groups again, with the same names and higher ids."""
    ids, count = _numbered(file.pg_status), len(_numbered(file.pg_config))
    earlier = set(ids[:-count] if 0 < 2 * count <= len(ids) else ())
    entries, latest = [each for each in file.entries if str(each.pg_id) not in earlier], dict[str, object]()
    for place in reversed(range(len(entries))):
        if latest.setdefault(entries[place].group, entries[place].pg_id) != entries[place].pg_id:
            return entries[place + 1 :]
    return entries


def _operations(entries: list[_Entry]) -> list[Operation]:
    """The entries of a batch stay `scheduled` for good. A `coalesced` one follows them, and has their state."""
    operations, recorded = list[Operation](), {each.record_id for each in entries}
    for _, alike in itertools.groupby(entries, lambda each: (each.group, each.sequence, each.p2p_seq_id)):
        *members, last = run = list(alike)
        if members and last.profiling_name.endswith("coalesced"):
            operations += (_operation(each, last)._replace(is_batched=True) for each in members)
            continue
        # A dump of only the unfinished entries lacks the `coalesced` one of a batch that has finished.
        is_cut = last.is_p2p and last.record_id is not None and last.record_id + 1 not in recorded
        is_batched = is_cut and bool(members)
        operations += (_operation(each, each)._replace(is_batched=is_batched, may_be_done=is_cut) for each in run)
    return operations


def _ranks(listed: str | list[int]) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,7}", listed)) if isinstance(listed, str) else listed)


def _operation(entry: _Entry, status: _Entry) -> Operation:
    backend, _, name = entry.profiling_name.rpartition(":")
    transfer = _TRANSFER.match(name)
    own = (each for each in entry.frames if each.filename.endswith(".py") and not is_torch_file(each.filename))
    return Operation(
        group=entry.group,
        sequence=None if entry.is_p2p or name.startswith(("send", "recv")) else entry.sequence,
        name=transfer[1] if transfer else name.strip("_")[:80],
        peer=int(transfer[2]) if transfer else None,
        is_done=status.state == "completed" or (status.retired and backend == "gloo"),  # Gloo records no state
        is_batched=False,
        may_be_done=False,
        has_started=status.state == "started",
        location=next((Frame(each.filename, each.line, each.name) for each in own), None),
        timeout_ms=entry.timeout_ms,
    )


def _issued(file: _File, entries: list[_Entry]) -> dict[str, int]:
    """The counters go by ids that differ among ranks. Ids and numbered names both rise as groups are made."""
    ids, names = _numbered(file.pg_status), _numbered(file.pg_config)
    seen = {str(entry.pg_id): entry.group for entry in entries}
    # Any further ids are of groups from before a restart.
    paired = dict(zip(ids[-len(names) :], names)) if len(ids) >= len(names) == len(file.pg_config) else {}
    if any(paired.get(key) != name for key, name in seen.items()):
        paired = {}
    known = {**paired, **seen}
    return {known[key]: each.last_enqueued_collective for key, each in file.pg_status.items() if key in known}
