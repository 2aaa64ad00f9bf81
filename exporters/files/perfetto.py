"""A timeline in Chrome's trace event format, which Perfetto opens."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from rankprof import schema
from rankprof.analysis.kernel_report import KernelSlice
from rankprof.analysis.tables.transfers import match_key
from rankprof.analysis.timeline import Placed
from rankprof.schema import Row

Event = dict[str, Any]

# How every timeline of ours starts.
SIGNATURE = re.compile(rb'{"displayTimeUnit":"ms","traceEvents":\[\n.*"name":"process_name","args":{"name":"rank ')
TRACKS = ("compute", "spans and modules", "ring", "waiting", "transfers", "kernels")
_TRACK_OF = {
    schema.PART: 0,
    **dict.fromkeys((schema.SPAN, schema.FORWARD, schema.BACKWARD, schema.RECOMPUTE), 1),
    **dict.fromkeys((schema.RING, schema.STEP, schema.COMPUTE), 2),
    schema.WAIT: 3,
    schema.TRANSFER: 4,
}
_LANES = 1000  # for each track


class Slice(NamedTuple):
    start_ns: int
    end_ns: int
    name: str
    category: str
    args: dict[str, Any]
    flow: Hashable = None


class RunTimeline(NamedTuple):
    iterations: list[Placed]  # grouped by rank
    names: dict[int, str]  # what follows each rank's number in its title
    kernels: Sequence[KernelSlice] = ()


def render(runs: list[RunTimeline]) -> Iterator[bytes]:
    origin_ns = min(min(each.start_ns for each in own) for run in runs for own in (run.iterations, run.kernels) if own)
    # Process 0 is the kernel's.
    first_pids, arrows = itertools.accumulate((max(run.names) + 1 for run in runs), initial=1), itertools.count()
    events = (event for run, pid in zip(runs, first_pids) for event in _events(run, origin_ns, pid, arrows))
    yield b'{"displayTimeUnit":"ms","traceEvents":[\n'
    yield from (b",\n" * bool(place) + msgspec.json.encode(event) for place, event in enumerate(events))
    yield b"\n]}\n"


def _events(run: RunTimeline, origin_ns: int, first_pid: int, arrows: Iterator[int]) -> Iterator[Event]:
    ends: dict[Hashable, dict[str, tuple[Event, Slice]]] = collections.defaultdict(dict)
    kernels: dict[int, dict[str, list[Slice]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for rank, stream, start_ns, end_ns, name in run.kernels:
        kernels[rank][stream].append(Slice(start_ns - origin_ns, end_ns - origin_ns, name, "kernel", {}))
    for rank, group in itertools.groupby(run.iterations, lambda each: each.rank):
        own, pid = [each._replace(start_ns=each.start_ns - origin_ns) for each in group], first_pid + rank
        yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": f"rank {rank} {run.names[rank]}"}}
        yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid - 1}}
        yield from _memory(pid, own)
        tracks = collections.defaultdict(list)
        for track, piece in itertools.chain.from_iterable(map(_slices, own)):
            tracks[track].append(piece)
        lanes = {
            track: [(TRACKS[track], each) for each in _lanes(pieces, nest=TRACKS[track] != "transfers")]
            for track, pieces in sorted(tracks.items())
        }
        streams = sorted(kernels[rank].items())
        lanes[TRACKS.index("kernels")] = [(title, each) for title, own in streams for each in _lanes(own, nest=True)]
        for track, titled in lanes.items():
            for lane, (title, in_lane) in enumerate(titled[:_LANES]):
                # Perfetto takes a thread's id to be unique over all processes.
                where = {"pid": pid, "tid": (pid * len(TRACKS) + track) * _LANES + lane}
                yield {"ph": "M", **where, "name": "thread_name", "args": {"name": title}}
                for piece in in_lane:
                    times = {"ts": piece.start_ns / 1e3, "dur": (piece.end_ns - piece.start_ns) / 1e3}
                    yield {"ph": "X", **where, **times, "name": piece.name, "cat": piece.category, "args": piece.args}
                    if piece.flow is not None:
                        ends[piece.flow][piece.args["operation"][-4:]] = where, piece
    for pair in (pair for pair in ends.values() if len(pair) == 2):
        (sender, sent), (receiver, received) = pair[schema.SEND], pair[schema.RECV]
        # Each end lies inside its slice, and the arrow never points back in time.
        start_ns = sent.start_ns + min(100, (sent.end_ns - sent.start_ns) // 2)
        end_ns = received.end_ns - min(100, (received.end_ns - received.start_ns) // 2)
        if start_ns <= end_ns:
            arrow = {"id": next(arrows), "name": "transfer", "cat": "transfer"}
            yield {"ph": "s", **sender, "ts": start_ns / 1e3, **arrow}
            yield {"ph": "f", "bp": "e", **receiver, "ts": end_ns / 1e3, **arrow}


def _memory(pid: int, iterations: list[Placed]) -> Iterator[Event]:
    for placed in iterations:
        each = placed.iteration
        sizes = {"allocated": each.allocated_bytes, "reserved": each.reserved_bytes, "peak": each.peak_bytes}
        if known := {name: round(size / 2**20, 2) for name, size in sizes.items() if size is not None}:
            at_us = (placed.start_ns + (each.device_ns or each.host_ns)) / 1e3
            yield {"ph": "C", "pid": pid, "ts": at_us, "name": "memory, MiB", "args": known}


def _slices(placed: Placed) -> Iterator[tuple[int, Slice]]:
    rank, start_ns, iteration, detail = placed
    rows = [] if detail is None else detail.rows
    paused_ns = sum(row.device_ns or 0 for row in rows if row.kind == schema.PART and row.name == schema.PAUSED)
    if iteration.device_ns is not None:
        name, args = (
            f"{iteration.phase} {iteration.number}",
            {"host_ms": iteration.host_ns / 1e6, "detail": bool(detail)},
        )
        yield 0, Slice(start_ns, start_ns + iteration.device_ns + paused_ns, name, "iteration", args)
    steps = collections.Counter[object]()
    for row in rows:
        steps[row.parent] += row.kind == schema.STEP
        timed = row.device_start_ns is not None and row.device_ns is not None
        if row.kind in _TRACK_OF and timed and (row.kind, row.name) != (schema.PART, schema.PAUSED):
            at_ns = start_ns + (row.device_start_ns or 0)
            args = _transfer(row) if row.kind == schema.TRANSFER else {}
            flow = (
                match_key(rank, row) if row.peer is not None and row.name.endswith((schema.SEND, schema.RECV)) else None
            )
            piece = Slice(
                max(0, at_ns),
                max(0, at_ns + (row.device_ns or 0)),
                _name(row, steps[row.parent] - 1),
                row.kind,
                args,
                flow,
            )
            yield _TRACK_OF[row.kind], piece


def _name(row: Row, step: int) -> str:
    if row.kind == schema.TRANSFER and row.peer is not None:
        return f"{row.name} {'to' if row.name.endswith(schema.SEND) else 'from'} {row.peer}"
    if row.kind in (schema.PART, schema.SPAN, schema.TRANSFER):
        return row.name
    if row.kind == schema.RING:
        return f"{row.method} {row.name}"
    return f"step {step}" if row.kind == schema.STEP else f"{row.name} {row.kind}".strip()


def _transfer(row: Row) -> dict[str, Any]:
    group = None if row.group is None else row.group.name
    known = {
        "operation": row.name,
        "group": group,
        "sequence": row.sequence,
        "bytes": row.size_bytes,
        "payload": row.payload,
    }
    return {key: value for key, value in known.items() if value is not None}


def _lanes(pieces: list[Slice], nest: bool) -> list[list[Slice]]:
    """The format lets slices of one lane nest, but never cross."""
    lanes: list[tuple[list[Slice], list[int]]] = []  # each with the ends of those that are open
    for piece in sorted(pieces, key=lambda each: (each.start_ns, -each.end_ns)):
        for placed, ends in lanes:
            while ends and ends[-1] <= piece.start_ns:
                ends.pop()
            if not ends or (nest and piece.end_ns <= ends[-1]):
                placed.append(piece)
                ends.append(piece.end_ns)
                break
        else:
            if len(lanes) < _LANES:
                lanes.append(([piece], [piece.end_ns]))
    return [placed for placed, _ in lanes]
