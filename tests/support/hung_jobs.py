"""Plays a job with tensor, expert and pipeline groups until it hangs, and writes what Flight Recorder would dump."""

from __future__ import annotations

import itertools
import pickle
import random
from pathlib import Path
from typing import NamedTuple

RANKS = range(16)
GROUPS = {
    "default_pg": [list(RANKS)],
    "tensor": [[rank, rank + 1] for rank in RANKS[::2]],
    "pipeline": [list(RANKS[first::4]) for first in range(4)],
    "expert": [list(RANKS[first : first + 4]) for first in RANKS[::4]],
}
NAMES = {(kind, own[0]): str(name) for name, (kind, own) in enumerate((k, g) for k in GROUPS for g in GROUPS[k])}
ITERATIONS = 3


class Call(NamedTuple):
    kind: str
    name: str
    peer: int | None = None
    host_waits: bool = False


class Dumping(NamedTuple):
    only_active: bool = False  # finished entries are left out
    batched: bool = False  # transfers go through `batch_isend_irecv`
    restarted: bool = False  # the process has had an earlier set of groups
    counters: bool = True  # older versions have no `pg_status`


def members(kind, rank):
    return next(own for own in GROUPS[kind] if rank in own)


def program(rank):
    layer = [Call("tensor", "all_gather"), Call("expert", "all_to_all"), Call("tensor", "reduce_scatter")]
    layers = [*layer, Call("expert", "all_gather", host_waits=True), *layer]
    before, after = (
        [Call("pipeline", name, peer) for name in ("recv", "send")] if peer in RANKS else [None, None]
        for peer in (rank - 4, rank + 4)
    )
    calls = before[0], *layers, after[1], after[0], *layers, before[1], Call("default_pg", "all_reduce", None, True)
    return list(filter(None, calls)) * ITERATIONS


PROGRAMS = [program(rank) for rank in RANKS]


def _meetings(rank):
    """For each call, a key that all who take part in it share, and those ranks."""
    counts = {}
    for call in PROGRAMS[rank]:
        own = members(call.kind, rank) if call.peer is None else sorted((rank, call.peer))
        yield (call.kind, *own, next(counts.setdefault((call.kind, *own), itertools.count()))), own


MEETINGS = [list(_meetings(rank)) for rank in RANKS]
PLACES = [{key: place for place, (key, _) in enumerate(own)} for own in MEETINGS]


def play(stops):
    """`stops` has how many calls each faulty host issues. Returns how many each rank has issued, and has finished."""
    finished = [0] * len(RANKS)

    def issued(rank):
        calls = PROGRAMS[rank]
        blocking = (place + 1 for place in range(finished[rank], len(calls)) if calls[place].host_waits)
        return min(next(blocking, len(calls)), stops.get(rank, len(calls)))

    while True:
        before = sum(finished)
        for rank in (each for each in RANKS if finished[each] < issued(each)):
            key, own = MEETINGS[rank][finished[rank]]
            if all(finished[each] == PLACES[each][key] < issued(each) for each in own):
                for each in own:
                    finished[each] += 1
        if sum(finished) == before:
            return [issued(rank) for rank in RANKS], finished


def dump(rank, issued, seen_finished, how):
    first_id, entries = len(GROUPS) * how.restarted, []
    status = {str(each): {"last_enqueued_collective": 999} for each in range(first_id)}
    counts = {kind: [0, 0] for kind in GROUPS}
    if how.restarted:  # the groups that were aborted had the same names
        stale = {"process_group": ("0", "default_pg"), "pg_id": 0, "collective_seq_id": 999, "state": "scheduled"}
        entries.append({**stale, "profiling_name": "nccl:all_reduce"})
    for place, call in enumerate(PROGRAMS[rank][:issued]):
        own, is_p2p, count = members(call.kind, rank), call.peer is not None, counts[call.kind]
        count[is_p2p] += 1
        ends = f" {own.index(rank)}{'->' if call.name == 'send' else '<-'}{own.index(call.peer)}" if is_p2p else ""
        entry = {
            "process_group": (NAMES[call.kind, own[0]], call.kind),
            "pg_id": first_id + list(GROUPS).index(call.kind),
            "profiling_name": f"nccl:{call.name}{ends}",
            **dict(zip(("collective_seq_id", "p2p_seq_id"), count)),
            "is_p2p": is_p2p,
            "state": "completed" if place < seen_finished else "scheduled",
        }
        status[str(entry["pg_id"])] = {"last_enqueued_collective": count[is_p2p]}
        if is_p2p and how.batched:  # only the batch's own entry ever leaves the first state
            entries += {**entry, "state": "scheduled"}, {**entry, "profiling_name": "nccl:coalesced"}
        else:
            entries.append(entry)
    entries = [{**each, "record_id": place} for place, each in enumerate(entries)]
    config = {NAMES[kind, members(kind, rank)[0]]: {"desc": kind, "ranks": str(members(kind, rank))} for kind in GROUPS}
    kept = [each for each in entries if each["state"] != "completed" or not how.only_active]
    return {"version": "2.9", "pg_config": config, "pg_status": status if how.counters else {}, "entries": kept}


def write_hang(folder, seed, how, faults):
    """In the second iteration, some hosts stop. Half have a failed device, and miss the end of their last calls."""
    chance, stops = random.Random(seed), {}
    for rank in chance.sample(RANKS, faults):
        length = len(PROGRAMS[rank]) // ITERATIONS
        stops[rank] = length + chance.randrange(length)
    issued, finished = play(stops)
    Path(folder).mkdir()
    for rank in RANKS:
        has_failed = issued[rank] == stops.get(rank) and chance.random() < 0.5
        content = dump(rank, issued[rank], finished[rank] - has_failed * chance.randint(1, 12), how)
        Path(folder, f"_dump_{rank}").write_bytes(pickle.dumps(content))
    return set(stops)
