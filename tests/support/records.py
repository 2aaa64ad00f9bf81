"""Writes records with chosen figures, through the real writer and its encoder."""

from pathlib import Path

import pytest

from rankprof.cli import main
from rankprof.hooks.record.encoder import Encoder
from rankprof.hooks.record.writer import Writer
from rankprof.schema import (
    COMPUTE,
    FINISHED,
    RING,
    STEP,
    TRANSFER,
    WAIT,
    Detail,
    End,
    Fact,
    Header,
    Iteration,
    Row,
    StepPlan,
)

SHARED = Path(__file__).resolve().parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published files in ../shared")


def write_rank(root, lines=(), *, rank=0, world_size=1, run_id="run", config=None, meta=None, peak=1 << 20, **header):
    """Returns the rank's file. With `status=None` it has no end."""
    status = header.pop("status", FINISHED)
    writer = Writer(Path(root))
    writer.write(Header(run_id, rank, world_size, "elsewhere", 1, "cuda:0", {}, {}, 10**18)._replace(**header))
    assert writer.close()
    path, ends = writer.folder / f"rank-{rank:05d}.jsonl", [End(10**9, status, peak)] * (status is not None)
    with path.open("ab") as file:  # the writer's thread would drop lines that come so fast
        file.writelines(map(Encoder().encode, (Fact("config", config), Fact("meta", meta or {}), *lines, *ends)))
    return path


def write_run(root, times_ms, **options):
    """`times_ms` has a list of iteration times for each rank. Returns the run's folder."""
    for rank, times in enumerate(times_ms):
        path = write_rank(root, iterations(times), rank=rank, world_size=len(times_ms), **options)
    return path.parent


def iterations(times_ms, phase="train", flags=0, first=0):
    times_ns = [round(ms * 1e6) for ms in times_ms]
    return [Iteration(phase, first + number, 0, ns, ns, flags, 1 << 20) for number, ns in enumerate(times_ns)]


def row(kind, parent, start_ns, length_ns, name="", **extra):
    return Row(kind, name, parent, 0, start_ns, 1, start_ns, length_ns, **extra)


def ring_schedule(steps, payload="kv"):
    sending = [StepPlan(((payload, 1),), ((0, step),), (((payload,), 1),)) for step in range(steps - 1)]
    return (*sending, StepPlan((), ((0, steps - 1),), (((), 1),)))


def ring_iteration(number, passes, flags=0, phase="train"):
    """Each pass is a direction, a schedule, and for each step its comm, compute, wait and total in ms."""
    rows, at = [], 0
    for direction, schedule, steps in passes:
        ring = len(rows)
        rows.append(row(RING, None, at, 1, direction, schedule=schedule))
        for times in steps:
            comm, compute, wait, total = (None if ms is None else round(ms * 1e6) for ms in times)
            step = len(rows)
            rows.append(row(STEP, ring, at, total))
            lengths = (TRANSFER, comm), (COMPUTE, compute), (WAIT, wait)
            rows += [row(kind, step, at, length) for kind, length in lengths if length != 0]
            at += total
    return [Iteration(phase, number, 0, at, at, flags), Detail(phase, number, rows)]


def export(*arguments):
    return main(["export", *map(str, arguments)])
