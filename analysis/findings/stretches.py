"""Finds stretches of a run in which iterations took longer than in the rest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, running_median, spread
from rankprof.analysis.runs.series import Series

_SHORTEST = 5  # iterations. Fewer are spikes
_LEAST_RATIO = 1.07
_LEAST_SHARE = 0.02  # of the run's time, that a stretch which is over must have cost
_QUICK_SHARE = 0.15  # of the iterations
_PLAIN_RATIO, _PLAIN_NS, _PLAIN_SHARE = 1.3, 3e6, 0.1
_SAME_PACE = 0.05  # of an iteration's time
_LONG_ENOUGH = 10  # iterations from a stretch's first sample to its last


class Stretch(NamedTuple):
    rows: slice
    time_ns: float  # the median in it
    usual_ns: float  # the median outside it
    quick_ns: float  # that of the run's quick iterations, which is less than `usual_ns` if it slowed gradually
    goes_on: bool


class Period(NamedTuple):
    """The iterations to which a finding is limited."""

    first: int
    last: int | None  # None if it goes on
    share: float  # of the run's time
    may_begin_earlier: bool = False  # in iterations that have no detail
    may_end_later: bool = False

    @property
    def text(self) -> str:
        text = f"from iteration {self.first} on" if self.last is None else f"in iterations {self.first} to {self.last}"
        return f"at least {text}" if self.may_begin_earlier or self.may_end_later else text

    @property
    def evidence(self) -> list[str]:
        text = "The job got no faster once that was over, so another cause may have taken its place."
        return [text] if self.may_end_later else []

    @property
    def cost(self) -> str:
        """A template for the finding's cost."""
        lead = "Since then, this has cost" if self.last is None else "In those iterations, this cost"
        return lead + " {share} of the time: {lost} of each {whole} iteration."

    def weight_of(self, slowdown: float) -> float:
        """One that is over ranks by what it cost the whole run."""
        return slowdown if self.last is None else 1 / (1 - self.share * (1 - 1 / slowdown))


def period_in(series: Series, rows: slice) -> Period:
    first, last = series.numbers[rows][[0, -1]].tolist()
    share = float(series.slowest_ns[rows].sum() / series.slowest_ns.sum())
    return Period(first, None if rows.stop == len(series) else last, share)


def period_between_samples(series: Series, sampled: Array, first: int, last: int) -> Period:
    """For a cause that shows in the sampled iterations from `first` to `last`, and not in the samples beside them.

    It began and ended between samples. The iteration times tell where, unless they stayed the same.
    """
    times_ns, places = series.slowest_ns, series.numbers.searchsorted(sampled)
    start, end = series.numbers.searchsorted([first, last]).tolist()
    inside_ns = times_ns[start : end + 1]
    earlier = _count_at_same_pace(inside_ns[::-1], times_ns[:start][::-1], start - 1 - places[places < start])
    later = _count_at_same_pace(inside_ns, times_ns[end + 1 :], places[places > end] - end - 1)
    period = period_in(series, slice(start - (earlier or 0), end + 1 + (later or 0)))
    return period._replace(may_begin_earlier=earlier is None, may_end_later=later is None)


def _count_at_same_pace(inside_ns: Array, next_ns: Array, next_samples: Array) -> int | None:
    """How many of the next iterations go on as before. None if the pace stays the same beyond the next sample."""
    unsampled = int(next_samples.min(initial=len(next_ns)))
    pace_ns, beyond_ns = np.median(inside_ns[-_SHORTEST:]), next_ns[unsampled : unsampled + _SHORTEST]
    step_ns = abs(np.median(beyond_ns) - pace_ns) if len(beyond_ns) else 0
    margin_ns = max(_SAME_PACE * pace_ns, 3 * spread(inside_ns), step_ns / 2)
    is_same = np.abs(next_ns[: unsampled + _SHORTEST] - pace_ns) <= margin_ns
    count = int(np.argmax(np.append(0, np.cumsum(is_same - 0.5))))
    return count if count <= unsampled else None if unsampled else 0


def is_long_stretch(sampled: Array) -> bool:
    """Whether so many sampled iterations in a row are more than a host's passing trouble."""
    return len(sampled) >= _SHORTEST and np.ptp(sampled) + 1 >= _LONG_ENOUGH


def highest_sum(values: Array) -> slice:
    """The consecutive values that add up to most."""
    sums = np.append(0, np.cumsum(values))
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    return slice(int(np.argmin(sums[: end + 1])), end)


def slower_stretch(time_ns: Array) -> Stretch | None:
    """The one that lasts to the end, or else the most costly."""
    count = len(time_ns)
    if count < 2 * _SHORTEST:
        return None
    smooth_ns = running_median(time_ns, _SHORTEST - 1)
    # The sum of the differences from the mean is lowest where a step up best fits the times.
    before = np.arange(1, count)
    start = 1 + int(np.argmin(np.cumsum(smooth_ns - smooth_ns.mean())[:-1] / np.sqrt(before * (count - before))))
    quick_ns = float(np.quantile(smooth_ns, 0.1))
    for rows in (slice(start, count), highest_sum(smooth_ns - (quick_ns + smooth_ns.max()) / 2)):
        inside_ns, outside_ns = time_ns[rows], np.delete(time_ns, rows)
        if min(len(inside_ns), len(outside_ns)) >= _SHORTEST:
            usual_ns = float(np.median(outside_ns))
            stretch = Stretch(rows, float(np.median(inside_ns)), usual_ns, min(usual_ns, quick_ns), rows.stop == count)
            is_costly = (stretch.time_ns - stretch.usual_ns) * len(inside_ns) >= _LEAST_SHARE * time_ns.sum()
            is_still_slow = smooth_ns[-1] > (stretch.time_ns + stretch.usual_ns) / 2
            if stretch.time_ns >= _LEAST_RATIO * stretch.usual_ns > 0 and (
                is_still_slow if stretch.goes_on else is_costly
            ):
                return stretch
    return None


def plainly_slower(time_ns: Array) -> Array:
    """Which iterations have the slower of two distinct paces. None do unless that costs much of the run."""
    none: Array = np.zeros(len(time_ns), bool)
    usual_ns = float(np.quantile(time_ns, _QUICK_SHARE)) if len(time_ns) else 0
    if not (is_slower := time_ns > max(_PLAIN_RATIO * usual_ns, usual_ns + _PLAIN_NS)).any():
        return none
    rise_ns = np.median(time_ns[is_slower]) - usual_ns
    is_slower, is_between = time_ns > usual_ns + rise_ns / 2, np.abs(time_ns - usual_ns - rise_ns / 2) < rise_ns / 4
    fewest = min(is_slower.sum(), np.sum(~is_slower))
    is_plain = (
        fewest >= max(2 * _SHORTEST, 4 * is_between.sum()) and rise_ns * is_slower.sum() >= _PLAIN_SHARE * time_ns.sum()
    )
    return is_slower if is_plain else none
