"""What holds a rank's memory: the lines that allocated the device's, and how the host's has grown."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rankprof.analysis.readers.facts import CountedStacks
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Site
from rankprof.analysis.wording import site_text, size_text

HOST_MEMORY = "host_memory"  # a finding's `cause`
_MOST_LINES = 3
_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE = 96 << 20, 0.05
_FEWEST_READINGS = 4


def lines_holding(record: Record, key: str) -> list[tuple[Site, int]]:
    """With the bytes of each. Those that hold far less than the first are left out."""
    fact = record.fact_as(key, CountedStacks)
    lines = [] if fact is None else fact.by_site().most_common(_MOST_LINES)
    return [(site, size_bytes) for site, size_bytes in lines if size_bytes >= lines[0][1] / 10]


def lines_text(lines: list[tuple[Site, int]], when: str = "") -> list[str]:
    return [f"It holds {size_text(size)} that was allocated{when} at {site_text(*site)}." for site, size in lines]


class HostGrowth(NamedTuple):
    per_s_bytes: float
    per_iteration_bytes: float | None
    latest_bytes: int
    is_in_workers: bool
    is_after_the_loop: bool  # most of it came after the last iteration that ended, so it is no leak of each

    def text(self, rank: int) -> str:
        whose = f"rank {rank}'s DataLoader workers" if self.is_in_workers else f"rank {rank}"
        each = "" if self.per_iteration_bytes is None else f"{size_text(self.per_iteration_bytes)} per iteration, or "
        when = ", mostly while no iteration ended" * self.is_after_the_loop
        return (
            f"The host memory of {whose} grew to {size_text(self.latest_bytes)}, "
            f"by {each}{size_text(self.per_s_bytes)} a second{when}."
        )

    @property
    def advice(self) -> str:
        if self.is_in_workers:
            return "Look for what the dataset keeps or caches. A large Python list is copied as a worker reads it."
        if self.is_after_the_loop:
            return "Look for what the job was building at the end, such as one very large list or array."
        return "Look for what the loop keeps on the host, such as a list of outputs or a cache."


def host_growth(record: Record) -> HostGrowth | None:
    """Memory that has risen through each third of the time since warm-up, and by much in all."""
    starts_ns = np.sort(np.concatenate([[], *(table["at_us"][table.timed] * 1000 for table in record.phases.values())]))
    readings = np.array([each for each in record.host_memory if len(starts_ns) and each.at_ns >= starts_ns[0]], float)
    found = []
    for column in (1, 2) if len(readings) >= _FEWEST_READINGS else ():
        # A worker that has ended, or been killed, has no reading.
        at_ns, sizes = readings[: len(np.trim_zeros(readings[:, column], "b")), [0, column]].T
        if len(sizes) < _FEWEST_READINGS:
            continue
        rises = np.diff(np.interp(np.linspace(at_ns[0], at_ns[-1], 4), at_ns, sizes))
        growth = float(sizes[-1] - sizes[0])
        if rises.min() > growth / 8 and growth > max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * sizes[0]):
            per_ns, last = growth / (at_ns[-1] - at_ns[0]), len(starts_ns) - 1
            iteration_ns = (starts_ns[-1] - starts_ns[0]) / max(last, 1)
            is_after = bool(last and np.interp(starts_ns[-1] + iteration_ns, at_ns, sizes) - sizes[0] < growth / 2)
            per_iteration = per_ns * iteration_ns if last and not is_after else None
            found.append(HostGrowth(per_ns * 1e9, per_iteration, int(sizes[-1]), column == 2, is_after))
    return max(found, key=lambda each: each.per_s_bytes, default=None)
