"""Debugging switches that were left on. What they cost is spread over all the work, so it is not given."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.host_bound import HostBound
from rankprof.analysis.findings.slow_rank import SlowRank
from rankprof.analysis.readers.facts import DebugSwitch
from rankprof.analysis.tables.frames import location_in
from rankprof.analysis.wording import line_text, subject

# By the start of a switch's name.
_EFFECTS = {
    "anomaly detection": "takes a stack trace for every operation, and may check every gradient",
    "tracemalloc": "follows every allocation that Python makes",
    "torch.profiler": "records every operation, and holds all of them in the host's memory",
    "CUDA_LAUNCH_BLOCKING": "makes the host wait for every kernel",
    "ASCEND_LAUNCH_BLOCKING": "makes the host wait for every operator",
    "PYTORCH_NO_": "asks the driver for the memory of every tensor",
    "TORCH_DISTRIBUTED_DEBUG": "has the ranks meet and compare their arguments before every collective",
    "TORCH_NCCL_NAN_CHECK": "checks the input of every collective",
    "": "logs every call",
}


@dataclasses.dataclass(frozen=True)
class DebugMode(Candidate):
    found: DebugSwitch
    is_on_all: bool

    kind, generality, weight, is_replayed, json_keys = "debug_mode", 1, 1.1, False, ("switch",)

    @property
    def switch(self) -> str:
        return self.found.name[:80]

    def may_cause(self, other: Candidate) -> bool:
        is_theirs = not self.is_on_all and other.ranks == self.ranks
        # A switch makes the job wait for its hosts, so any difference between them then shows as a slow rank.
        is_on_a_host = self.is_on_all and isinstance(other, SlowRank) and other.held_up_by != "device"
        is_its_trace = self.switch == "torch.profiler" and other.kind == "memory_growth"
        return (
            is_theirs
            or is_on_a_host
            or is_its_trace
            or other.kind in ("host_bound", "device_sync", "exposed_communication")
        )

    def replaces(self, other: Candidate) -> bool:
        """Idle time that no function of the user's holds is the switch's own cost, and needs no other advice."""
        return isinstance(other, HostBound) and other.is_spread and self.is_on_all

    def words(self) -> Words:
        effect = next(text for start, text in _EFFECTS.items() if self.switch.startswith(start))
        location, where = location_in(self.found.stack), "" if self.is_on_all else f" on {subject(self.ranks, None)}"
        evidence = [] if location is None else [f"It was switched on at {line_text(location)}."]
        return Words(
            f"A debugging switch is on{where}: {self.switch}. It {effect}.",
            evidence,
            "Switch it off unless you are debugging.",
            location=location,
            other_cost="Its cost is spread over all the work, so only a run without it can show how much that is.",
        )


def find(case: Case) -> Iterator[Candidate]:
    having: dict[str, dict[int, DebugSwitch]] = collections.defaultdict(dict)
    for record in case.everyone.records:
        for each in record.fact_as("debug_switches", list[DebugSwitch]) or ():
            having[each.name][record.rank] = each
    for own in list(having.values())[: len(_EFFECTS)]:
        yield DebugMode(list(own), None, next(iter(own.values())), len(own) == len(case.everyone.records))
