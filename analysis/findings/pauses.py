"""Time that each iteration loses to causes which the record marks, and by how much it stands out apart from those."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.arrays import Array, running_median, spread, without_narrow_peaks
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.runs.series import Series
from rankprof.schema import DATA, DECODE, DENOISING, GC, GENERATION, INFERENCE, NEW_PASS

NEIGHBOURS = 4  # on each side. A longer stretch is a change of pace
LEAST_PAUSE_NS = 20e6
FEWEST_SPIKES = 3  # a busy host stretches the odd iteration of any job
_SPREADS = 6
_QUICK_SHARE = 0.3  # of the iterations. Their distance from the quickest round them is a measure of the noise
_LARGER = 1.2
_SIDE_COSTS = 3  # a compilation also slows what follows it, such as the first backward, by up to this multiple
_COST_IN_THE_NEXT = 0.25  # at most, as a share of the compilation's time


def recompiling_ns(series: Series) -> Array:
    compiling_ns = np.zeros(series.time_ns.shape)
    for position, record in enumerate(series.records):
        for each in record.compilations:
            row = int(series.numbers.searchsorted(each.number))
            if each.phase == series.phase and each.reason is not None and each.number in series.numbers[row : row + 1]:
                compiling_ns[row, position] += each.ns
    longest_ns: Array = compiling_ns.max(axis=1)
    if longest_ns.all() or not longest_ns.any():
        return np.minimum(longest_ns, series.slowest_ns)
    # The device may hide some of it. The next iteration is slower too, as it starts from cold caches.
    most_ns, times_ns = _SIDE_COSTS * longest_ns, series.time_ns.mean(axis=1)
    with_next_ns = most_ns + _COST_IN_THE_NEXT * np.append(0, longest_ns[:-1])
    most_ns = with_next_ns if np.sum(with_next_ns == 0) >= FEWEST_ITERATIONS else most_ns
    lost_ns: Array = np.clip(times_ns - np.median(times_ns[most_ns == 0]), 0, most_ns)
    return lost_ns


def epoch_start_ns(series: Series) -> Array:
    """How much longer the batch takes where a loader begins a pass. If it does in every iteration, all of its time."""
    starts = series.column("flags").astype(int) & NEW_PASS != 0
    if not starts.any():
        return np.zeros(len(series))
    data_ns = np.nan_to_num(series.part_ns(DATA))
    usual_ns = np.median(data_ns[~starts]) if not starts.all() else 0
    lost_ns: Array = np.where(starts, np.maximum(data_ns - usual_ns, 0), 0).max(axis=1)
    return lost_ns


def generating_ns(series: Series) -> Array:
    """By iteration and rank. A pipeline's decode is no generation."""
    times_ns: Array = np.nan_to_num(series.part_ns(GENERATION) + series.part_ns(DECODE))
    return np.where(np.nan_to_num(series.part_ns(DENOISING)) > 0, 0, times_ns)


def longer_answers_ns(series: Series) -> Array:
    """How much longer each iteration is than it would be with the usual number of steps. It may be negative."""
    steps = np.nan_to_num(series.column("steps")).max(axis=1, initial=0)
    if not steps.any():
        return np.zeros(len(series))
    stepping_ns = (generating_ns(series) + np.nan_to_num(series.part_ns(DENOISING))).max(axis=1)
    more_ns: Array = (steps - np.median(steps)) * np.median(stepping_ns[steps > 0] / steps[steps > 0])
    return more_ns


def without_marked_pauses_ns(series: Series) -> Array:
    explained_ns = recompiling_ns(series) + epoch_start_ns(series) + longer_answers_ns(series) + series.detail_delay_ns
    rest_ns: Array = np.maximum(series.slowest_ns - explained_ns, 0)
    return rest_ns


def without_pauses_ns(series: Series) -> Array:
    """An iteration whose larger batch or other model explains its time is given the median, which flattens a trend."""
    rest_ns = without_marked_pauses_ns(series)
    if len(series):
        rest_ns[series.is_another_call] = np.median(rest_ns[~series.is_another_call])
        rest_ns[_has_more_to_do(series, rest_ns)] = np.median(rest_ns)
    return rest_ns


def _has_more_to_do(series: Series, time_ns: Array) -> Array:
    """Which iterations take longer because they are given more than most. In inference, any larger call may.

    Time can grow faster than the input: attention goes with the square of the length, and large inputs miss the caches.
    """
    found: Array = np.zeros(len(series), bool)
    for sizes in series.input_sizes:
        if usual := np.median(sizes[~series.is_another_call]):
            longest_ns = np.inf if series.phase == INFERENCE else _LARGER * np.median(time_ns) * (sizes / usual) ** 2
            found |= (sizes > _LARGER * usual) & (time_ns <= longest_ns)
    return found


def unmarked_collections_ns(series: Series) -> Array:
    """By iteration and rank: the pauses that are garbage collections, though their time is in some other part.

    A device may hide such a collection, so it counts only as far as its iteration stands out.
    """
    collecting_ns = np.zeros(series.time_ns.shape)
    for position, record in enumerate(series.records):
        if record.collections:
            at_ns, ns = np.array(record.collections, float).T
            collecting_ns[:, position] = series.sum_by_iteration(position, at_ns / 1e3, ns)
    if not collecting_ns.any():
        return collecting_ns
    lost_ns = excess_ns(without_pauses_ns(series) - np.nan_to_num(series.part_ns(GC)).max(axis=1))[:, None]
    return np.where(collecting_ns > lost_ns / 2, np.minimum(collecting_ns, lost_ns), 0)


def period_of(numbers: Array) -> int | None:
    """Every how many iterations these come, if they are regular."""
    gaps = np.diff(numbers)
    return int(np.median(gaps)) if len(gaps) > 1 and np.mean(gaps == np.median(gaps)) >= 0.7 else None


def excess_ns(time_ns: Array) -> Array:
    """By how much each iteration stands out from its neighbours. Zero for all but spikes."""
    if len(time_ns) <= NEIGHBOURS:
        return np.zeros(len(time_ns))
    usual_ns = running_median(time_ns, NEIGHBOURS)
    more_ns = time_ns - usual_ns
    is_spike = more_ns > np.maximum(usual_ns / 2, max(_SPREADS * spread(more_ns), LEAST_PAUSE_NS))
    if is_spike.sum() < FEWEST_SPIKES:
        return np.where(is_spike, more_ns, 0)
    # A cause that has shown itself also makes pauses that just miss the threshold, or that lie among too many others.
    above_ns = time_ns - without_narrow_peaks(time_ns, 2 * NEIGHBOURS)
    quick_ns = np.quantile(above_ns, _QUICK_SHARE)
    is_spike |= above_ns - quick_ns > max(np.median(more_ns[is_spike]) / 2, _SPREADS * quick_ns)
    if len(rest := np.flatnonzero(~is_spike)) > NEIGHBOURS:
        more_ns = time_ns - np.interp(np.arange(len(time_ns)), rest, running_median(time_ns[rest], NEIGHBOURS))
    return np.where(is_spike, np.maximum(more_ns, 0), 0)
