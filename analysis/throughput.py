"""The whole job's tokens and model FLOPs per second."""

from __future__ import annotations

import collections
from itertools import compress
from typing import NamedTuple

from rankprof.analysis.label import Label
from rankprof.analysis.layout import coordinates_of
from rankprof.analysis.record import Record
from rankprof.analysis.summaries import Columns

_SAME_TOKENS = ("tp", "pp")  # ranks that differ only on these axes work on the same tokens


class Throughput(NamedTuple):
    tokens_per_s: float | None
    flops_per_s: float | None
    caveat: str | None = None


class Totals(NamedTuple):
    """One rank's, over the iterations after warm-up that every rank of the phase timed."""

    time_ns: float
    tokens: float | None
    flops: float | None


def throughput_of(records: list[Record], label: Label, phase: str) -> Throughput:
    by_rank = {record: record.summaries.phases[phase] for record in records if phase in record.summaries.phases}
    by_rank = {record: columns for record, columns in by_rank.items() if any(columns.timed())}
    common: set[int] | None = None
    for columns in by_rank.values():
        numbers = columns.of_timed("number")
        common = set(numbers) if common is None else common.intersection(numbers)
    totals = {record: _totals(columns, common or set()) for record, columns in by_rank.items()}
    return throughput_from(totals, label, complete=len(records) == records[0].header.world_size)


def _totals(columns: Columns, numbers: set[int]) -> Totals:
    chosen = [number in numbers for number in columns["number"]]
    tokens, flops = (
        [each for each in compress(column, chosen) if each >= 0] for column in (columns["tokens"], columns.flops)
    )
    return Totals(
        sum(compress(columns["device_ns"], chosen)),
        sum(tokens) if tokens else None,
        sum(flops) if flops else None,
    )


def throughput_from(totals: dict[Record, Totals], label: Label, complete: bool) -> Throughput:
    """At the pace of the slowest rank."""
    seconds = max((each.time_ns for each in totals.values()), default=0) / 1e9
    has_tokens = any(each.tokens is not None for each in totals.values())
    has_flops = any(each.flops is not None for each in totals.values())
    if not seconds or not (has_tokens or has_flops):
        return Throughput(None, None)
    if not complete:
        return Throughput(None, None, "throughput is unknown without every rank's record")
    tokens, caveat = _job_tokens(totals, label) if has_tokens else (None, None)
    flops = sum(each.flops or 0 for each in totals.values()) if has_flops else None
    return Throughput(None if tokens is None else tokens / seconds, None if flops is None else flops / seconds, caveat)


def _job_tokens(shared: dict[Record, Totals], label: Label) -> tuple[float | None, str | None]:
    totals = {record: each.tokens or 0 for record, each in shared.items()}
    if len(totals) == 1:
        return sum(totals.values()), None
    places = {record: coordinates_of(record) for record in totals}
    sizes = label.layout.sizes or ({} if label.contradiction else label.sizes)
    split = [axis for axis in _SAME_TOKENS if sizes.get(axis, 1) > 1 or any(p.get(axis) for p in places.values())]
    all_placed = len({tuple(sorted(place.items())) for place in places.values()}) == len(places)
    if not (sizes or all_placed or label.layout.whole_models):
        return None, "tokens per second is left out, as ranks may share tokens; RANKPROF_CONFIG gives the layout"
    if all(axis in place for place in places.values() for axis in split):
        # Each slice of the model sees every token once. Some, such as a pipeline's later stages, may count none.
        slices: dict[tuple[int, ...], float] = collections.defaultdict(float)
        for record, total in totals.items():
            slices[tuple(places[record][axis] for axis in split)] += total
        return max(slices.values()), None
    # With a label alone, each rank that counted stands for one share of the batch.
    counted = [total for total in totals.values() if total]
    shares = len(totals) / (sizes.get("tp", 1) * sizes.get("pp", 1))
    return sum(counted) / max(len(counted), 1) * shares, None
