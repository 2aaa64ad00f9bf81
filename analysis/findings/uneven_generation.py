"""Ranks that wait for whichever of them is generating the longest answer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.arrays import lower_median
from rankprof.analysis.findings.candidate import MEAN_COST, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.pauses import generating_ns
from rankprof.analysis.replay.work import GENERATING
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.wording import percent_text, time_text

_MOST_GROWTH = 1.5  # of a token's time, which rises with the length of its context


@dataclasses.dataclass(frozen=True)
class UnevenGeneration(Candidate):
    share: float  # of an iteration, that the longest generation takes
    steps: tuple[float, float]  # of the longest, and of a typical rank's
    lost_ns: float
    if_shared: float  # the slowdown against the same tokens shared evenly

    kind, generality, is_replayed, json_keys = "uneven_generation", 1, False, ("share",)

    @property
    def explains(self) -> set[str]:
        return set(GENERATING)

    def replaces(self, other: Candidate) -> bool:
        """Longer answers are also more to train on."""
        return other.kind == "uneven_work" and other.weight < self.weight

    def words(self) -> Words:
        longest, typical = self.steps
        return Words(
            f"The ranks wait for the longest generated answer "
            f"({longest:,.0f} tokens against {typical:,.0f} on a typical rank). "
            f"Generation takes {self.share:.0%} of the time.",
            [
                f"The extra tokens take {time_text(self.lost_ns)} per iteration, and no device is to blame.",
                f"Sharing the same tokens evenly would save {percent_text(1 - 1 / self.if_shared)} of the time.",
            ],
            "Lower the limit on the answers' length, give each rank more prompts, or generate in separate workers.",
            MEAN_COST,
        )


def find(case: Case) -> Iterator[Candidate]:
    series = case.everyone
    steps = np.nan_to_num(series.column("steps"))
    rows = np.flatnonzero(steps.any(axis=1))
    # Ranks that never meet do not wait for each other.
    if len(rows) < FEWEST_ITERATIONS or len(series.ranks) < 2 or (len(case.sample) and not case.sample.transfers):
        return
    times_ns, steps = generating_ns(series)[rows], steps[rows]
    # Ranks that generate by themselves and then meet all take as long over the whole iteration.
    if np.median(np.ptp(series.time_ns[rows], axis=1)) > np.median(np.ptp(times_ns, axis=1)) / 2:
        return
    longest_ns, longest = times_ns.max(axis=1), steps[np.arange(len(rows)), times_ns.argmax(axis=1)]
    typical_ns, typical = lower_median(times_ns, axis=1), lower_median(steps, axis=1)
    by_length_ns = _MOST_GROWTH * longest_ns * np.maximum(1 - typical / np.maximum(longest, 1), 0)
    lost_ns = np.minimum(longest_ns - typical_ns, by_length_ns)
    if lost_ns.any():
        shared_ns = np.minimum(longest_ns - times_ns.mean(axis=1), lost_ns)
        yield UnevenGeneration(
            [],
            case.slowdown_by(float(lost_ns.sum()) / len(series)),
            round(float(longest_ns.sum()) / len(series) / case.mean_ns, 4),
            (float(longest.mean()), float(typical.mean())),
            float(lost_ns.sum()) / len(series),
            case.slowdown_by(float(shared_ns.sum()) / len(series)),
        )
