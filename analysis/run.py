"""A run: the records of its ranks."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from rankprof.analysis.communication import Wire
from rankprof.analysis.label import label_of
from rankprof.analysis.record import Record
from rankprof.analysis.status import outcome_of
from rankprof.analysis.tables import TABLES
from rankprof.analysis.throughput import throughput_of
from rankprof.redaction import redact_meta
from rankprof.schema import CAPTURED


def _leave_out_captures(records: list[Record]) -> list[tuple[str, int, int]]:
    """On every rank, since the others wait. So they do while a profiler starts and stops, on either side."""
    captured = sorted({each[1:4] for record in records for each in record.captures if each.tool is not None})
    for phase, first, last in captured:
        for record in records:
            if phase in record.summaries.phases:
                record.summaries.phases[phase].flag(first - 1, last + 1, CAPTURED)
    return captured


class Run:
    """`docs/api.md` says which of its attributes are public."""

    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.id = records[0].header.run_id
        self.world_size = records[0].header.world_size
        self.phases = list(dict.fromkeys(phase for record in records for phase in record.summaries.phases))
        self.label = label_of(records)
        self.config = self.label.text
        self.assumed: list[str] = []  # a label has only what was seen
        self.given_meta: dict[str, Any] = redact_meta(records[0].fact("meta", dict) or {}, [])
        detected = next(filter(None, (record.fact("model", dict) for record in records)), {})
        self.meta = {**{key: value for key, value in detected.items() if value is not None}, **self.given_meta}
        self.phase_facts: dict[str, dict[str, Any]] = {}  # for some phases: the `dtype`, and the `name` it was given
        for record in reversed(records):
            facts = record.fact("phases", dict) or {}
            self.phase_facts.update({phase: each for phase, each in facts.items() if isinstance(each, dict)})
        described = next(filter(None, (record.fact("workload", dict) for record in records)), {})
        self.workload: dict[str, Any] = {"script": records[0].header.script}
        self.workload.update({key: described.get(key) for key in ("model", "parameters", "batch")})
        self.captured = _leave_out_captures(records)
        self.outcome = outcome_of(records)
        self.status = self.outcome.status

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - {record.rank for record in self.records})

    def unheard_in(self, phase: str) -> list[int]:
        """The ranks that may have run the phase, though nothing of it is in their records. One may be the slowest."""
        cut_short = (each.rank for each in self.records if phase not in each.summaries.phases and not each.whole)
        return sorted([*self.missing_ranks, *cut_short])

    @property
    def damage(self) -> list[str]:
        return [record.damage for record in self.records if record.damage is not None]

    @property
    def throughput(self) -> dict[str, dict[str, float | None]]:
        """For each phase, the whole job's `tokens_per_s` and `flops_per_s`."""
        rates = {phase: throughput_of(self.records, self.label, phase) for phase in self.phases}
        return {
            phase: {"tokens_per_s": each.tokens_per_s, "flops_per_s": each.flops_per_s} for phase, each in rates.items()
        }

    def table(self, name: str) -> dict[str, list[Any]]:
        """A dict of equally long columns, ready for `pandas.DataFrame`. What was not measured is None."""
        if name not in TABLES:
            raise ValueError(f"there is no table {name!r}; choose from {', '.join(TABLES)}")
        columns: dict[str, list[Any]] = {column: [] for column in ("rank", *TABLES[name][0])}
        for row in self.rows(name):
            for column, value in zip(columns.values(), row):
                column.append(value)
        return columns

    def rows(self, table: str) -> Iterator[tuple[Any, ...]]:
        wire = functools.cache(lambda: Wire(self.records))
        return ((record.rank, *row) for record in self.records for row in TABLES[table][1](record, wire))

    def __repr__(self) -> str:
        return f"<rankprof run {self.id!r}: config {self.config!r}, world size {self.world_size}, {self.status}>"
