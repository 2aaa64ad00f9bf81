"""A job that waits for its data. One rank that waits longer than its peers is `slow_rank`'s to find."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.findings.case import Case, Finding
from rankprof.analysis.replay.sample import KINDS
from rankprof.schema import DATA

_LEAST_SLOWDOWN = 1.15


class DataLoading(NamedTuple):
    data_ns: float  # the mean, over the iterations, of the longest wait
    iteration_ns: float


def find(case: Case) -> Iterator[Finding]:
    work, data = case.work, KINDS.index(DATA)
    if work is None or not work.own_ns[:, :, data].any():
        return
    totals_ns = work.own_ns.copy()
    totals_ns[:, :, data] = 0
    excess_ns = np.maximum(work.own_ns[:, :, data] - work.typical_ns[:, :, data], 0)
    totals_ns[:, case.slow_ranks, data] = excess_ns[:, case.slow_ranks]
    slowdown = case.slowdown(work.scaled_to(totals_ns))
    if slowdown >= _LEAST_SLOWDOWN:
        longest_ns = (work.own_ns - totals_ns)[:, :, data].max(axis=1).mean()
        yield Finding("data_loading", [], slowdown, DataLoading(float(longest_ns), case.measured_ns))
