"""A run: the records of its ranks."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from rankprof.analysis.readers.record import Record
from rankprof.analysis.runs.label import label_of
from rankprof.analysis.runs.status import outcome_of
from rankprof.redaction import redact_meta
from rankprof.schema import CAPTURED, EVAL, FINISHED


def _leave_out_captures(records: list[Record]) -> list[tuple[str, int, int]]:
    """On every rank, since the others wait. So they do while a profiler starts and stops, on either side."""
    captured = sorted({each[1:4] for record in records for each in record.captures if each.tool is not None})
    for phase, first, last in captured:
        for record in records:
            if phase in record.phases:
                record.phases[phase].flag(first - 1, last + 1, CAPTURED)
    return captured


class Run:
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.id = records[0].header.run_id
        self.world_size = records[0].header.world_size
        self.missing_ranks = sorted(set(range(self.world_size)) - {record.rank for record in records})
        self.phases = list(dict.fromkeys(phase for record in records for phase in record.phases))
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
        self.has_embedding = described.get("has_embedding") is True
        self.peak_tflops: float | None = None  # a command's, in place of the job's and the table's
        self.captured = _leave_out_captures(records)
        self.outcome = outcome_of(records)
        self.status = self.outcome.status

    def unheard_in(self, phase: str) -> list[int]:
        """The ranks that may have run the phase, though nothing of it is in their records. One may be the slowest."""
        cut_short = (each.rank for each in self.records if phase not in each.phases and not each.whole)
        return sorted([*self.missing_ranks, *cut_short])

    @property
    def damage(self) -> list[str]:
        return [record.damage for record in self.records if record.damage is not None]

    @property
    def fused_communication(self) -> list[str]:
        """The libraries whose kernels communicate."""
        return sorted({name for record in self.records for name in record.texts("fused_communication")})

    @property
    def hides_waiting(self) -> bool:
        """Whether some of the ranks' waiting is known to look like work."""
        return bool(self.fused_communication) or any(each.fact("untimed_waits", bool) for each in self.records)

    @property
    def never_updated(self) -> bool:
        """Whether it trained to its end with an optimizer that is not seen, so that only its evaluation is recorded."""
        is_unseen = any(each.fact("never_updated", bool) for each in self.records)
        return is_unseen and self.status == FINISHED and list(self.phases) == [EVAL]

    def since(self, firsts: Mapping[str, int]) -> Run:
        """A copy without the iterations before these numbers, by phase."""
        recent = copy.copy(self)
        recent.records = [record.since(firsts) for record in self.records]
        return recent

    def __repr__(self) -> str:
        return f"<rankprof run {self.id!r}: config {self.config!r}, world size {self.world_size}, {self.status}>"
