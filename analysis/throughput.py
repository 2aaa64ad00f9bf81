"""The whole job's tokens and model FLOPs per second."""

from __future__ import annotations

import collections
from typing import NamedTuple

from rankprof.analysis.label import Label, coordinates_of
from rankprof.analysis.record import Record, timed
from rankprof.schema import TOKENS_SEEN, Iteration

_SAME_TOKENS = ("tp", "pp")  # ranks that differ only on these axes work on the same tokens


class Throughput(NamedTuple):
    tokens_per_s: float | None
    flops_per_s: float | None
    caveat: str | None = None


def throughput_of(records: list[Record], label: Label, phase: str) -> Throughput:
    """Over the iterations after warm-up that every rank of the phase timed, at the pace of the slowest."""
    by_rank = {
        record: {each.number: each for each in record.iterations if each.phase == phase and timed(each)}
        for record in records
    }
    by_rank = {record: iterations for record, iterations in by_rank.items() if iterations}
    common = set.intersection(*map(set, by_rank.values())) if by_rank else set()
    shared = {record: [iterations[number] for number in common] for record, iterations in by_rank.items()}
    every = [each for iterations in shared.values() for each in iterations]
    seconds = max((sum(each.device_ns or 0 for each in iterations) for iterations in shared.values()), default=0) / 1e9
    has_tokens, has_flops = (any(getattr(each, name) is not None for each in every) for name in ("tokens", "flops"))
    if not seconds or not (has_tokens or has_flops):
        return Throughput(None, None)
    if len(records) < records[0].header.world_size:
        return Throughput(None, None, "throughput is unknown without every rank's record")
    tokens, caveat = _job_tokens(shared, label) if has_tokens else (None, None)
    flops = sum(each.flops or 0 for each in every) if has_flops else None
    return Throughput(None if tokens is None else tokens / seconds, None if flops is None else flops / seconds, caveat)


def _job_tokens(shared: dict[Record, list[Iteration]], label: Label) -> tuple[float | None, str | None]:
    totals = {record: sum(each.tokens or 0 for each in iterations) for record, iterations in shared.items()}
    if len(totals) == 1:
        return sum(totals.values()), None
    places = {record: coordinates_of(record) for record in totals}
    split = [axis for axis in _SAME_TOKENS if label.sizes.get(axis, 1) > 1 or any(p.get(axis) for p in places.values())]
    if not label.sizes and not any(places.values()):
        if any(each.flags & TOKENS_SEEN for iterations in shared.values() for each in iterations):
            return None, "tokens per second is left out, as the layout is unknown and ranks may share tokens"
        return sum(
            totals.values()
        ), "tokens per second assumes that no two ranks share a token, as the layout is unknown"
    if all(axis in place for place in places.values() for axis in split):
        # Each slice of the model sees every token once. Some, such as a pipeline's later stages, may count none.
        slices: collections.Counter[tuple[int, ...]] = collections.Counter()
        for record, total in totals.items():
            slices[tuple(places[record][axis] for axis in split)] += total
        return max(slices.values()), None
    # With a label alone, each rank that counted stands for one share of the batch.
    counted = [total for total in totals.values() if total]
    shares = len(totals) / (label.sizes.get("tp", 1) * label.sizes.get("pp", 1))
    return sum(counted) / max(len(counted), 1) * shares, None
