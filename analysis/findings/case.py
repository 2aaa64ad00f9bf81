"""What the findings are drawn from, and what they are."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.replay.sample import Sample
from rankprof.analysis.replay.work import Work
from rankprof.analysis.series import Series
from rankprof.analysis.timings import FEWEST_ITERATIONS
from rankprof.schema import ALL_PARTS, CHECKPOINT, DATA, GC

# A cause that costs less than this is not worth a finding.
LEAST_SLOWDOWN = 1.05
# Past this, the replay lacks some of what the job did.
MOST_REPLAY_ERROR = 0.15


class Finding(NamedTuple):
    kind: str
    ranks: list[int]
    slowdown: float | None
    evidence: Any  # a named tuple of the kind's own


class Case:
    def __init__(self, series: Series, sample: Sample) -> None:
        self.series, self.sample = series, sample
        self.work = Work(sample) if len(sample) >= FEWEST_ITERATIONS and sample.time_ns.any() else None
        # What earlier findings have claimed, so that later ones leave it as it is.
        self.slow_ranks: list[int] = []
        self.slow_transfers: Array = np.zeros(len(sample.transfers), bool)

    @functools.cached_property
    def measured_ns(self) -> float:
        return float(self.sample.time_ns.mean(axis=0).max())

    @functools.cached_property
    def replayed_ns(self) -> float:
        return self.sample.play()

    @property
    def replay_error(self) -> float:
        return self.replayed_ns / self.measured_ns - 1

    def slowdown(self, work_ns: Array | None = None, wire_ns: Array | None = None) -> float:
        """The iteration time, over what it would be with these lengths."""
        changed_ns = self.sample.play(work_ns, wire_ns)
        unexplained_ns = max(0, self.measured_ns - self.replayed_ns)
        return (self.replayed_ns + unexplained_ns) / max(changed_ns + unexplained_ns, 1)

    def overall_slowdown(self) -> float | None:
        """With each kind of work at its mean, and each kind of transfer at its median."""
        if self.work is None:
            return None
        alike: dict[Hashable, list[int]] = collections.defaultdict(list)
        for index, transfer in enumerate(self.sample.transfers):
            alike[transfer.kind].append(index)
        wire_ns = self.sample.wire_ns.copy()
        for indices in alike.values():
            wire_ns[indices] = np.median(wire_ns[indices])
        return self.slowdown(self.work.all_typical(), wire_ns)

    @property
    def parts_without_waits(self) -> list[str]:
        """Their times in the summaries are a rank's own work."""
        sample = self.sample
        if not len(sample):
            return [DATA, GC, CHECKPOINT]
        return [part for part in ALL_PARTS if sample.waited_in[part] == 0]

    def ranks_at(self, positions: Any) -> list[int]:
        return sorted(self.series.ranks[position] for position in positions)
