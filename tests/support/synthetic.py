"""Writes data-parallel runs of any size with chosen times, through the real writer."""

import functools
import random
from pathlib import Path

from records import write_rank

from rankprof.hooks.timing.sampling import Sampler
from rankprof.schema import (
    FORWARD,
    PART,
    PARTS,
    SPAN,
    TRANSFER,
    WAIT,
    WARMUP,
    Compilation,
    Detail,
    Fact,
    Frame,
    Group,
    Iteration,
    Row,
    Stacks,
    StackSample,
)

USUAL_MS = {"data": 2, "gc": 0, "forward": 30, "backward": 60, "optimizer": 7}
WIRE_NS = 1_000_000
BYTES = 1 << 30


def write_ddp(root, ranks=4, iterations=22, extra=None, seed=0, noise=0.005, sampled=False, **options):
    """An iteration takes 100 ms. `extra(rank, number)` gives further ms by part. Returns the run's folder.

    `header(rank)`, `facts(rank)`, `tokens(rank, number)`, `allocated(rank, number)` and `span` are optional.
    So are `clock(rank, ns)`, what a rank's clock reads at that time, and `like(rank)`, another rank whose times it
    has, which makes a large run quicker to write. `sampled` may be a function that says which iterations have
    detail, and `exchanges` adds so many short all-reduces to forward, `exchanges_after_ms` into it.
    `own_ns` is what rankprof's hooks take in an iteration with detail.
    `loader_idle(rank)` gives every iteration stack samples, by which the rank's loader is idle for that share.
    `compiling_ms(number)` says how much of an iteration is a recompilation.
    """
    chance = random.Random(seed)
    jitters = [chance.gauss(1, noise) for _ in range(9973)]

    def times_of(rank, number):
        more, scale = (extra and extra(rank, number)) or {}, jitters[(rank * 7919 + number * 101) % len(jitters)]
        return {part: round((ms * scale + more.get(part, 0)) * 1e3) * 1000 for part, ms in USUAL_MS.items()}

    def arrival_ns(times):
        return sum(times.values()) - times["optimizer"]

    like = options.get("like", lambda rank: rank)
    models = set(map(like, range(ranks)))
    last_ns = [max(arrival_ns(times_of(rank, number)) for rank in models) for number in range(iterations)]
    group = Group("0", tuple(range(ranks)))

    other_group = Group("1", group.ranks)

    @functools.lru_cache(maxsize=32)
    def lines_of(rank):
        lines, at_ns, sampler = [Fact(*pair) for pair in options.get("facts", lambda _: {})(rank).items()], 0, Sampler()
        for number in range(iterations):
            times = times_of(rank, number)
            issued_ns, over_ns = arrival_ns(times), last_ns[number] + WIRE_NS
            times["backward"] += over_ns - issued_ns
            total_ns, size = sum(times.values()), options.get("allocated", lambda *_: BYTES)(rank, number)
            parts_ns = tuple(times.get(part, 0) for part in PARTS)
            tokens = options.get("tokens", lambda *_: None)(rank, number)
            flags = WARMUP * (number < 2)
            read_ns = options.get("clock", lambda rank, ns: ns)(rank, at_ns)
            lines.append(
                Iteration("train", number, read_ns, total_ns, total_ns, flags, size, size, size, parts_ns, tokens)
            )
            if ms := options.get("compiling_ms", lambda _: 0)(number):
                lines.append(Compilation("train", number, ms * 10**6, "train.py:3 in loss", (), "size mismatch"))
            if "loader_idle" in options:
                lines.append(_stacks(number, times, options["loader_idle"](rank)))
            if sampled(number) if callable(sampled) else not sampled or sampler.wants(number):
                rows = _rows(times, group, number, issued_ns, over_ns, options.get("span", "loss"))
                start_ns = times["data"] + times["gc"] + options.get("exchanges_after_ms", 0) * 10**6
                _add_exchanges(rows, start_ns, other_group, number, options.get("exchanges", 0))
                lines.append(Detail("train", number, rows, stream=0, own_ns=options.get("own_ns", 0)))
                sampler.learn(len(rows), total_ns, True)
            at_ns += total_ns
        return lines, size

    for rank in range(ranks):
        (lines, peak), header = lines_of(like(rank)), {"device": "cpu", **options.get("header", lambda _: {})(rank)}
        path = write_rank(
            Path(root), lines, rank=rank, world_size=ranks, peak=peak, config=options.get("config"), **header
        )
    return path.parent


def _stacks(number, times, loader_idle):
    stack = (Frame("train.py", 5, "main"),)
    samples = [
        StackSample(stack, part, "python", ns, None, ns, round(loader_idle * ns)) for part, ns in times.items() if ns
    ]
    return Stacks("train", number, True, samples, times)


def _row(kind, name, start_ns, length_ns, **extra):
    return Row(kind, name, None, 0, start_ns, length_ns, start_ns, length_ns, **extra)


def _add_exchanges(rows, start_ns, group, number, count):
    for index in range(count):
        at_ns, exchange = (
            start_ns + 20_000 * index,
            {"group": group, "sequence": number * count + index, "size_bytes": 64},
        )
        rows.append(_row(TRANSFER, "all_reduce", at_ns, 2000, transfer=len(rows), **exchange))
        rows.append(_row(WAIT, "", at_ns, 2000, transfer=len(rows) - 1))


def _rows(times, group, number, issued_ns, over_ns, span):
    exchange = {"transfer": 0, "group": group, "sequence": number, "size_bytes": 10**6}
    rows = [
        _row(TRANSFER, "all_reduce", issued_ns, over_ns - issued_ns, **exchange),
        _row(WAIT, "", issued_ns, over_ns - issued_ns, transfer=0),
    ]
    at_ns = 0
    for part, ns in times.items():
        rows += [_row(PART, part, at_ns, ns)] if ns else []
        rows += (
            [_row(FORWARD, "Model", at_ns, ns), _row(SPAN, span, at_ns + 1000, ns - 1000)] if part == FORWARD else []
        )
        at_ns += ns
    return rows
