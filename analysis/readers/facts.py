"""The types of the facts that have a structure. `Record.fact_as` checks a fact against one."""

import collections

from msgspec import Struct

from rankprof.analysis.readers.lines import Count
from rankprof.analysis.report import Site
from rankprof.analysis.tables.frames import counts_by_site


class CountedStack(Struct):
    stack: tuple[str, ...]
    count: Count  # of calls, or of bytes


class CountedStacks(Struct):
    count: Count  # in all, with those whose stacks are not listed
    stacks: list[CountedStack]

    def by_site(self) -> "collections.Counter[Site]":
        return counts_by_site((each.stack, each.count) for each in self.stacks)


class Fetches(Struct):
    mean_ns: Count  # between two calls
    stack: tuple[str, ...]


class DebugSwitch(Struct):
    name: str
    stack: tuple[str, ...]


class ReservedByDevice(Struct):
    own: str
    others: dict[str, Count]
