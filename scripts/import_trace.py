#!/usr/bin/env python3
"""Turns an operation trace into an ordinary run, keeping its rank numbers.

The trace is in the form of ByteDance Seed's StragglerAnalysis: a row for each operation of each recorded worker.
docs/blame.md says how it is read.
"""

from __future__ import annotations

import argparse
import collections
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rankprof import schema
from rankprof.hooks.record.encoder import Encoder
from rankprof.hooks.record.run_folder import create_record
from rankprof.schema import Detail, End, Fact, Group, Header, Iteration, Line, Row
from rankprof.version import VERSION

COLUMNS = ("rank", "dp_rank", "stage", "step", "optype", "start_ts", "duration", "seq_id", "gmc")
PARTS = {
    "forward-compute": schema.FORWARD,
    "backward-compute": schema.BACKWARD,
    "optimizer": schema.OPTIMIZER,
    "gc": schema.GC,
}
# For each collective: its kind, and who takes part.
COLLECTIVES = {
    "params-all-gather": ("all_gather", "stage"),
    "grads-reduce-scatter": ("reduce_scatter", "stage"),
    "separate-grads-all-reduce": ("all_reduce", "stage"),
    "embedding-grads-all-reduce": ("all_reduce", "ends"),
    "optimizer-clip-main-grad": ("all_reduce", "all"),
    "layernorm-grads-all-reduce": ("all_reduce", "tensor"),
}
# For each send and receive: the step from its stage to its peer's.
POINT_TO_POINT = {"forward-send": 1, "forward-recv": -1, "backward-send": -1, "backward-recv": 1}
# Times are float32 seconds.
SLACK_NS = 500_000


class BadTrace(Exception):
    pass


class Op(NamedTuple):
    start_ns: int
    end_ns: int
    optype: str
    sequence: int
    chunk: int


class Transfer(NamedTuple):
    op: Op
    name: str
    group: Group
    sequence: int
    peer: int | None
    needed_ns: int | None  # when the computation that needs it starts


class Trace:
    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self.ops: dict[int, dict[int, list[Op]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        self.place: dict[int, tuple[int, int]] = {}
        for rank, replica, stage, step, optype, start_s, length_s, sequence, chunk in zip(*map(columns.get, COLUMNS)):
            if optype not in (*PARTS, *COLLECTIVES, *POINT_TO_POINT):
                raise BadTrace(f"it has an operation of the unknown type {optype!r}")
            if not (math.isfinite(start_s) and 0 <= length_s < math.inf and 0 <= rank < schema.MAX_RANKS and step >= 0):
                raise BadTrace(f"rank {rank}'s {optype} in step {step} has an impossible time or number")
            if self.place.setdefault(rank, (replica, stage)) != (replica, stage):
                raise BadTrace(f"rank {rank} has two places in the layout")
            op = Op(round(start_s * 1e9), round((start_s + length_s) * 1e9), optype, sequence, chunk)
            self.ops[rank][step].append(op)
        self.rank_at = {place: rank for rank, place in self.place.items()}
        self.replicas, self.stages = (len(set(axis)) for axis in zip(*self.rank_at))
        if self.rank_at.keys() != {(dp, pp) for dp in range(self.replicas) for pp in range(self.stages)}:
            raise BadTrace("some pair of a data-parallel rank and a stage has no worker")
        if len(self.rank_at) < len(self.place):
            raise BadTrace("two workers have the same data-parallel rank and stage")
        self.chunks = max(columns["gmc"]) + 1

    def members(self, rank: int, who: str) -> Group:
        replica, stage = self.place[rank]
        name, places = {
            "stage": (f"dp of stage {stage}", [(each, stage) for each in range(self.replicas)]),
            "ends": (f"embedding of replica {replica}", [(replica, 0), (replica, self.stages - 1)]),
            "pipeline": (f"pipeline {replica}", [(replica, each) for each in range(self.stages)]),
            "all": ("all", list(self.rank_at)),
            "tensor": (f"tp of rank {rank}", [(replica, stage)]),  # its other ranks were not recorded
        }[who]
        return Group(name, tuple(sorted({self.rank_at[place] for place in places})))

    def transfers(self, rank: int, ops: list[Op]) -> list[Transfer]:
        work = [op for op in ops if op.optype in PARTS and op.end_ns > op.start_ns]
        found, counts = [], collections.Counter[Group]()
        for op in ops:
            if op.optype in COLLECTIVES:
                name, who = COLLECTIVES[op.optype]
                group = self.members(rank, who)
                needing = work if name == "all_gather" else [each for each in work if each.optype == "optimizer"]
                needed_ns = next((each.start_ns for each in needing if each.start_ns > op.end_ns - SLACK_NS), None)
                found.append(Transfer(op, name, group, counts[group], None, needed_ns))
                counts[group] += 1
        for optype in POINT_TO_POINT:
            found += self._between_stages(rank, optype, ops)
        return sorted(found, key=lambda each: each.op)

    def _between_stages(self, rank: int, optype: str, ops: list[Op]) -> Iterator[Transfer]:
        """Each belongs to one computation, in order. An interleaved schedule also records some that were not made."""
        direction, name = optype.split("-")
        work = [op for op in ops if op.optype == f"{direction}-compute"]
        own = [op for op in ops if op.optype == optype and work]
        if name == schema.RECV:
            own = [op for op in own if op.start_ns <= work[-1].start_ns + SLACK_NS]
            work = work[max(0, len(work) - len(own)) :]
        else:
            own = [op for op in own if op.end_ns >= work[0].end_ns - SLACK_NS]
        step, (replica, stage) = POINT_TO_POINT[optype], self.place[rank]
        pipeline = self.members(rank, "pipeline")
        group = pipeline._replace(name=f"{pipeline.name} {direction}")
        made = [(op, each) for op, each in zip(own, work) if 0 <= each.chunk + step < self.chunks]
        for sequence, (op, each) in enumerate(made):
            peer = self.rank_at[replica, (stage + step) % self.stages]
            yield Transfer(op, name, group, sequence, peer, each.start_ns if name == schema.RECV else None)


class Step:
    """One worker's step. The trace gives no waits, so they are the times when it computes nothing."""

    def __init__(self, ops: list[Op], transfers: list[Transfer]) -> None:
        self.start_ns, self.end_ns = min(op.start_ns for op in ops), max(op.end_ns for op in ops)
        self.rows: list[Row] = []
        self.gaps: list[tuple[str, int, int]] = []  # in which nothing is recorded, each with what follows it
        self._at_ns = self.start_ns
        heads: dict[tuple[int, int], int] = {}
        for position, (op, name, group, sequence, peer, _) in enumerate(transfers):
            head = position if peer is None else heads.setdefault(op[:2], position)
            extra = {"group": group, "sequence": sequence, "peer": peer, "payload": op.optype.replace("recv", "send")}
            self.add(schema.TRANSFER, name, op.start_ns, op.end_ns, transfer=head, **extra)
        pending = collections.deque(sorted(enumerate(transfers), key=lambda pair: pair[1].op.end_ns))
        hidden: list[tuple[int, Transfer]] = []
        for op in [op for op in ops if op.optype in PARTS and op.end_ns > op.start_ns] + [None]:
            until_ns = self.end_ns if op is None else max(op.start_ns, self._at_ns)
            while pending and pending[0][1].op.end_ns <= until_ns + SLACK_NS:
                position, transfer = pending[0]
                if op is not None and transfer.op.start_ns > until_ns:
                    break
                pending.popleft()
                if transfer.op.end_ns > self._at_ns:
                    self._wait(position, transfer.op.optype, transfer.op.start_ns, min(transfer.op.end_ns, until_ns))
                elif transfer.needed_ns is not None:
                    hidden.append((position, transfer))
            for position, transfer in [pair for pair in hidden if (pair[1].needed_ns or 0) <= until_ns]:
                hidden.remove((position, transfer))
                self._wait(position, transfer.op.optype, self._at_ns, self._at_ns)
            if op is not None:
                self._skip_to(until_ns, op.optype)
                self._at_ns = max(op.end_ns, until_ns)
                self.add(schema.PART, PARTS[op.optype], until_ns, self._at_ns)

    def _skip_to(self, at_ns: int, following: str) -> None:
        self.gaps.append((following, self._at_ns, max(at_ns, self._at_ns)))
        self._at_ns = max(at_ns, self._at_ns)

    def _wait(self, position: int, optype: str, start_ns: int, end_ns: int) -> None:
        self._skip_to(min(start_ns, end_ns), optype)
        self.add(schema.WAIT, "", self._at_ns, max(end_ns, self._at_ns), transfer=self.rows[position].transfer)
        self._at_ns = max(end_ns, self._at_ns)

    def add(self, kind: str, name: str, start_ns: int, end_ns: int, **extra: Any) -> None:
        at_ns = start_ns - self.start_ns
        self.rows.append(Row(kind, name, None, 0, at_ns, None, at_ns, end_ns - start_ns, **extra))


def lines_of(trace: Trace, rank: int, steps: dict[int, Step], usual_gap_ns: dict[str, int]) -> Iterator[Line]:
    replica, stage = trace.place[rank]
    tensor = world_size(trace) // len(trace.place)
    sizes = {"dp": trace.replicas, "tp": tensor, "pp": trace.stages}
    yield Fact("config", "-".join(f"{axis}{size}" for axis, size in sizes.items()))
    yield Fact("layout", {"sizes": sizes, "coordinates": {"dp": replica, "pp": stage}, "sources": ["a trace"]})
    at_ns = 0
    for number, step in sorted(steps.items()):
        # A gap is the host's delay as far as is usual. Past that it is a wait for something that was not recorded.
        for following, start_ns, end_ns in step.gaps:
            if end_ns - start_ns > 2 * usual_gap_ns[following] + SLACK_NS:
                step.add(schema.WAIT, "idle", start_ns + usual_gap_ns[following], end_ns)
        length_ns = step.end_ns - step.start_ns
        parts_ns = tuple(
            sum(row.device_ns or 0 for row in step.rows if row.kind == schema.PART and row.name == part)
            for part in schema.PARTS
        )
        yield Iteration(schema.TRAIN, number, at_ns, length_ns, length_ns, parts_ns=parts_ns)
        yield Detail(schema.TRAIN, number, step.rows, stream=0)
        at_ns += length_ns
    yield End(at_ns, schema.FINISHED, None)


def world_size(trace: Trace) -> int:
    """One rank of each tensor-parallel group is recorded."""
    return len(trace.place) * math.ceil((max(trace.place) + 1) / len(trace.place))


def read(path: Path) -> Trace:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise BadTrace("reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.read_table(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise BadTrace("it does not exist" if not path.exists() else f"it cannot be read as Parquet: {error}") from None
    if missing := [name for name in COLUMNS if name not in table.column_names or table[name].null_count]:
        raise BadTrace(f"it lacks values in the column {missing[0]}")
    if not table.num_rows:
        raise BadTrace("it has no rows")
    return Trace({name: table[name].to_pylist() for name in COLUMNS})


def write(trace: Trace, root: Path) -> Path:
    steps = {
        rank: {number: Step(sorted(ops), trace.transfers(rank, sorted(ops))) for number, ops in own.items()}
        for rank, own in trace.ops.items()
    }
    gaps = collections.defaultdict(list)
    for step in (step for own in steps.values() for step in own.values()):
        for following, start_ns, end_ns in step.gaps:
            gaps[following].append(end_ns - start_ns)
    usual_gap_ns = {following: statistics.median_low(lengths) for following, lengths in gaps.items()}
    run_id, now_ns = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}", time.time_ns()
    for rank in sorted(steps):
        folder, file = create_record(root, run_id, rank)
        header = Header(run_id, rank, world_size(trace), "unknown", 0, "gpu", {"rankprof": VERSION}, {}, now_ns)
        with open(file, "wb") as record:
            record.writelines(map(Encoder().encode, (header, *lines_of(trace, rank, steps[rank], usual_gap_ns))))
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, metavar="TRACE.parquet")
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder in which runs are kept")
    options = parser.parse_args()
    try:
        print(write(read(options.trace), options.folder))
    except BadTrace as error:
        print(f"cannot import {options.trace}: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"cannot write in {options.folder}: {error.strerror}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
