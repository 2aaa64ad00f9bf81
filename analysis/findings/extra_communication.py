"""Gradients that are reduced after every micro-batch, where once for each update would do."""

from __future__ import annotations

import bisect
import collections
import dataclasses
from collections.abc import Container, Hashable, Iterator

import numpy as np

from rankprof.analysis.findings.candidate import STEADY_COST, TRANSFERS, Candidate, Words, at_least
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.slow_rank import SlowRank
from rankprof.analysis.readers.record import Record
from rankprof.analysis.tables.transfers import match_key
from rankprof.analysis.wording import size_text, time_text
from rankprof.schema import BACKWARD, FORWARD, OPTIMIZER, PART, TRANSFER, WAIT, Detail, Row

_LEAST_SHARE = 0.4  # of the trainable bytes, which a reduction of the gradients carries even at half precision
_IF_REPLICATED = (
    "Reduce them only once. Under DDP, run the forward and backward of every micro-batch but the last inside "
    "model.no_sync()."
)
_IF_SHARDED = (
    "If each rank has room for the whole gradients, reduce them only once. For every micro-batch but the last, call "
    "model.set_requires_gradient_sync(False), or under FSDP1 use model.no_sync()."
)


@dataclasses.dataclass(frozen=True)
class ExtraCommunication(Candidate):
    count: int
    size_bytes: int
    lost_ns: float
    wire_ns: float  # of the extra reductions, in each iteration
    is_sharded: bool  # the reductions are FSDP's
    on_cpu: bool  # there, reductions also slow the computation beside them, by an amount that is not seen

    kind, generality, json_keys = "extra_communication", 1, ("count",)

    @property
    def explains(self) -> set[str]:
        return {TRANSFERS}

    @property
    def is_a_lower_bound(self) -> bool:
        return self.on_cpu

    def replaces(self, other: Candidate) -> bool:
        """The threads that reduce may take more from one rank's backward than from another's."""
        in_backward = isinstance(other, SlowRank) and other.part == BACKWARD and other.excess_ns < self.wire_ns
        return self.on_cpu and in_backward

    def words(self) -> Words:
        size, lost = size_text(self.size_bytes), time_text(self.lost_ns)
        return Words(
            f"Gradients are reduced {self.count} times for each optimizer step, where once would do.",
            [f"Each reduction carries {size}, and the extra ones take {lost} per iteration."],
            _IF_SHARDED if self.is_sharded else _IF_REPLICATED,
            at_least(STEADY_COST) if self.on_cpu else STEADY_COST,
        )


def _repeats(detail: Detail, operation: str, least_bytes: float) -> Iterator[list[list[Row]]]:
    """For each group and update: the reductions that came with each backward, if they were the same each time."""
    parts = sorted((row.host_start_ns, row.host_ns or 0, row.name) for row in detail.rows if row.kind == PART)
    # A collection or a recomputation cuts one backward into several stretches.
    turns = [each for each in parts if each[2] in (FORWARD, BACKWARD, OPTIMIZER)]
    turns = [each for before, each in zip([None, *turns], turns) if before is None or before[2] != each[2]]
    starts, updates = [each[0] for each in turns], np.cumsum([each[2] == OPTIMIZER for each in turns]).tolist()
    found: dict[Hashable, dict[int, list[Row]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    in_forward_bytes = collections.Counter[str]()
    for row in detail.rows:
        if row.kind == TRANSFER and row.name == operation and row.group is not None and len(row.group.ranks) > 1:
            turn = bisect.bisect_right(starts, row.host_start_ns) - 1
            if turn >= 0 and turns[turn][2] == BACKWARD:
                found[row.group.name, updates[turn]][turn].append(row)
            elif turn >= 0 and turns[turn][2] == FORWARD:
                in_forward_bytes[row.group.name] += row.size_bytes or 0
    for by_turn in found.values():
        reductions = [rows for rows in by_turn.values() if _size(rows) >= least_bytes]
        sizes = list(map(_size, reductions))
        # Tensor parallelism reduces activations, and does so in forward too.
        group = reductions[0][0].group if reductions else None
        if group and len(sizes) > 1 and max(sizes) < 1.01 * min(sizes) and in_forward_bytes[group.name] < sizes[0] / 4:
            yield reductions


def _size(rows: list[Row]) -> int:
    return sum(row.size_bytes or 0 for row in rows)


def _in_record(case: Case, record: Record, numbers: list[int]) -> Iterator[list[list[Row]]]:
    """Other sharded optimizers must scatter after each backward, and so must attention over a gathered sequence."""
    has_fsdp = (record.fact("layout", dict) or {}).get("fully_sharded")
    may_skip_scatters = has_fsdp and case.series.run.label.detected.layout.ranks(("cp",)) == 1
    if trainable_bytes := record.fact("trainable_bytes", int):
        for _, detail in record.details(case.series.phase, numbers):
            for operation in ("all_reduce", "reduce_scatter") if may_skip_scatters else ("all_reduce",):
                yield from _repeats(detail, operation, _LEAST_SHARE * trainable_bytes)


def _waits_ns(case: Case, record: Record, keys: Container[Hashable]) -> list[int]:
    """In each replayed iteration, the rank's waits for some transfers."""
    return [
        sum(
            row.device_ns or 0
            for row in detail.rows
            if row.kind == WAIT
            and row.transfer is not None
            and match_key(record.rank, detail.rows[row.transfer]) in keys
        )
        for _, detail in record.details(case.series.phase, case.sample.numbers)
    ]


def find(case: Case) -> Iterator[Candidate]:
    sample, records = case.sample, case.series.records
    if case.work is None or not any(
        next(_in_record(case, each, sample.numbers[-1:]), None) for each in records[:: len(records) // 8 + 1]
    ):
        return
    repeats = [(record.rank, each) for record in records for each in _in_record(case, record, sample.numbers)]
    extra = {match_key(rank, row) for rank, each in repeats for rows in each[:-1] for row in rows}
    is_extra = np.array([each.key in extra for each in sample.transfers], bool)
    slowdown = case.slowdown(wire_ns=np.where(is_extra, 0, sample.wire_ns))
    if not sample.stages.any():
        # A wait for DDP's reductions also copies their results out, which on the CPU takes as long as they do.
        waits_ns = np.median([_waits_ns(case, record, extra) for record in records], axis=1)
        slowdown = max(slowdown, case.measured_ns / max(case.measured_ns - float(waits_ns.min()), 1))
    longest = max((each for _, each in repeats), key=len)
    lost_ns, wire_ns = case.measured_ns * (1 - 1 / slowdown), float(sample.wire_ns[is_extra].sum()) / len(sample)
    on_cpu, is_sharded = records[0].device == "cpu", any(each[0][0].name != "all_reduce" for _, each in repeats)
    yield ExtraCommunication([], slowdown, len(longest), _size(longest[0]), lost_ns, wire_ns, is_sharded, on_cpu)
