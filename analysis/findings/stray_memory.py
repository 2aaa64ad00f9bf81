"""Memory that ranks hold on another rank's device."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.readers.facts import ReservedByDevice
from rankprof.analysis.runs.run import Run
from rankprof.analysis.wording import ranks, sentence, size_text, subject


@dataclasses.dataclass(frozen=True)
class StrayMemory(Candidate):
    owners: list[int]
    sizes: list[int]  # by the position in `ranks`

    kind, generality, weight, is_replayed = "stray_memory", 1, 1.1, False

    def replaces(self, other: Candidate) -> bool:
        """The owner has its own copy of what the others put on its device."""
        return other.kind == "memory_imbalance" and set(other.ranks) <= set(self.owners)

    def words(self) -> Words:
        least, most = min(self.sizes), max(self.sizes)
        size = f"{'up to ' * (least < most)}{size_text(most)}{' each' * (len(self.ranks) > 1)}"
        return Words(
            sentence(f"{subject(self.ranks, None, 'holds', 'hold')} {size} on the device of {ranks(self.owners)}"),
            ["Each such rank also keeps a context on that device, which takes more memory than is counted here."],
            "Pass map_location to torch.load, and call set_device before the first tensor is made on a device.",
            other_cost=sentence(f"{ranks(self.owners)} cannot use that memory"),
        )


def stray_in(run: Run) -> StrayMemory | None:
    facts = {record: fact for record in run.records if (fact := record.fact_as("reserved_by_device", ReservedByDevice))}
    users = collections.defaultdict(list)
    for record, fact in facts.items():
        users[record.header.host, fact.own].append(record.rank)
    owners, sizes = set(), collections.Counter[int]()
    for record, fact in facts.items():
        for name, size_bytes in fact.others.items():
            if theirs := users.get((record.header.host, name)):
                owners.update(theirs)
                sizes[record.rank] += size_bytes
    return StrayMemory(list(sizes), None, sorted(owners), list(sizes.values())) if sizes else None


def find(case: Case) -> Iterator[Candidate]:
    if (found := stray_in(case.everyone.run)) is not None:
        yield found
