"""A job that waits for its data. One rank that waits longer than its peers is `slow_rank`'s to find."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.wording import (
    subject,
    time_text,
)
from rankprof.schema import DATA

MORE_WORKERS = "more DataLoader workers (num_workers, prefetch_factor), or keep the data on a local disk"


@dataclasses.dataclass(frozen=True)
class DataLoading(Candidate):
    data_ns: float  # the mean, over the iterations, of the longest wait
    iteration_ns: float

    kind, generality, least_slowdown = "data_loading", 3, 1.15

    @property
    def explains(self) -> set[str]:
        return {DATA}

    def words(self) -> Words:
        who = subject(self.ranks, None, "waits for its", "wait for their") if self.ranks else "the job waits for its"
        evidence = (
            f"a replayed iteration of {time_text(self.iteration_ns)} waits {time_text(self.data_ns)} for its batch"
        )
        return Words(f"{who} data loading", [evidence], MORE_WORKERS)


def find(case: Case) -> Iterator[Candidate]:
    work, data = case.work, KINDS.index(DATA)
    if work is None or not (data_ns := work.own_ns[:, :, data]).any():
        return
    slowdown = case.slowdown(np.where(case.sample.kind == data, 0, case.sample.work_ns))
    if slowdown >= DataLoading.least_slowdown:
        waiting = np.flatnonzero(data_ns.mean(axis=0) > data_ns.mean(axis=0).max() / 10)
        named = case.ranks_at(waiting) if len(waiting) < data_ns.shape[1] and case.sample.has_all_ranks else []
        yield DataLoading(named, slowdown, float(data_ns.max(axis=1).mean()), case.measured_ns)
