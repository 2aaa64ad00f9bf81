"""Pauses: garbage collection, checkpoints, and iterations that are far longer than those round them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rankprof.analysis.arrays import Array, spread
from rankprof.analysis.findings.case import LEAST_SLOWDOWN, Case, Finding
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import OCCASIONAL
from rankprof.analysis.timings import FEWEST_ITERATIONS

_NEIGHBOURS = 4  # on each side. A longer stretch is a change of pace
_LEAST_NS = 20e6
_LONE_NS = 250e6
_MOST_EXAMINED = 200


class Spike(NamedTuple):
    cause: str | None  # a part
    iterations: int
    of_iterations: int
    pause_ns: float  # the median
    period: int | None
    worst_iteration: int
    ranks_paused: int


def excess_ns(time_ns: Array) -> Array:
    """By how much each iteration stands out from its neighbours. Zero for all but spikes."""
    if len(time_ns) < FEWEST_ITERATIONS:
        return np.zeros(len(time_ns))
    usual_ns = np.median(sliding_window_view(np.pad(time_ns, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1), axis=1)
    more_ns = time_ns - usual_ns
    return np.where(more_ns > np.maximum(usual_ns / 2, max(6 * spread(more_ns), _LEAST_NS)), more_ns, 0)


def find(case: Case) -> Iterator[Finding]:
    series = case.series
    if len(series) < FEWEST_ITERATIONS:
        return
    explained_ns = np.zeros(len(series))
    for part in OCCASIONAL:
        paused_ns = np.nan_to_num(series.part_ns(part))
        lost_ns = paused_ns.max(axis=1) * _share_lost(case, part)
        explained_ns += lost_ns
        if lost_ns.any():
            yield from _finding(case, part, lost_ns, paused_ns > np.median(lost_ns[lost_ns > 0]) / 2)
    lost_ns = excess_ns(series.slowest_ns - explained_ns)
    # A busy host stretches the odd iteration of any job.
    if np.count_nonzero(lost_ns) >= 3 or lost_ns.max() > max(_LONE_NS, 2 * np.median(series.slowest_ns)):
        cause, paused = _cause(case, lost_ns)
        yield from _finding(case, cause, lost_ns, paused)


def _share_lost(case: Case, part: str) -> float:
    """How much of the longest pause in an iteration the job loses. A pipeline may hide it, or meet several."""
    work, kind = case.work, KINDS.index(part)
    if work is None or not work.own_ns[:, :, kind].any():
        return 1.0
    saved_ns = case.replayed_ns - case.sample.play(np.where(case.sample.kind == kind, 0, case.sample.work_ns))
    return float(saved_ns / work.own_ns[:, :, kind].max(axis=1).mean())


def _cause(case: Case, lost_ns: Array) -> tuple[str | None, Array]:
    """The part whose work grew, and on which ranks. Where ranks wait in a part, only detail can tell."""
    rows = np.sort(np.argsort(-lost_ns)[: min(_MOST_EXAMINED, np.count_nonzero(lost_ns))])
    grown = {}
    for part in set(case.parts_without_waits) - set(OCCASIONAL):
        part_ns = np.nan_to_num(case.series.part_ns(part))
        grown[part] = rows, part_ns[rows] - np.median(part_ns, axis=0)
    if case.work is not None and (sampled := np.isin(case.sample.rows, rows)).any():
        more_ns = (case.work.own_ns - np.median(case.work.own_ns, axis=0))[sampled]
        for kind, name in enumerate(KINDS):
            if name not in OCCASIONAL:
                grown.setdefault(name, (case.sample.rows[sampled], more_ns[:, :, kind]))
    shares = {part: more.max(axis=1).sum() / lost_ns[at].sum() for part, (at, more) in sorted(grown.items())}
    cause = max(shares, key=shares.__getitem__, default=None)
    if cause is None or shares[cause] < 0.5:
        return None, np.zeros((0, len(case.series.ranks)), bool)
    at, more = grown[cause]
    return cause, more > lost_ns[at, None] / 2


def _finding(case: Case, cause: str | None, lost_ns: Array, paused: Array) -> Iterator[Finding]:
    series = case.series
    total_ns = float(series.slowest_ns.sum())
    slowdown = total_ns / max(total_ns - float(lost_ns.sum()), 1)
    if slowdown < LEAST_SLOWDOWN:
        return
    long = lost_ns > np.median(lost_ns[lost_ns > 0]) / 4
    gaps = np.diff(series.numbers[long])
    period = int(np.median(gaps)) if len(gaps) > 1 and np.mean(gaps == np.median(gaps)) >= 0.7 else None
    positions = np.flatnonzero(paused.any(axis=0))
    # One rank is named only if it is the same one again and again.
    alone = len(positions) == 1 and len(series.ranks) > 1 and paused.sum() >= FEWEST_ITERATIONS
    worst = int(series.numbers[np.argmax(lost_ns)])
    evidence = Spike(
        cause, int(long.sum()), len(series), float(np.median(lost_ns[long])), period, worst, len(positions)
    )
    yield Finding("spike", case.ranks_at(positions) if alone else [], slowdown, evidence)
