"""By how much rankprof's own detail lengthens an iteration. That shows where a host barely keeps ahead of its device."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.arrays import Array, lower_median, running_median
from rankprof.analysis.readers.record import Record

_MOST_ROW_NS, _ROW_BYTES = 100_000, 64  # a row takes the host about half that time
_FEWEST_ROWS = 200  # the delay from fewer cannot be told from noise
_NEIGHBOURS, _FURTHEST = 2, 3  # iterations without detail: how many on each side, and how far off the nearest may be
_LEAST_SHARE = 0.05  # of an iteration
_MOST_RANKS = 64


def most_delay_ns(rows: float) -> float:
    return rows * _MOST_ROW_NS if rows >= _FEWEST_ROWS else 0


def detail_delay_ns(records: list[Record], phase: str, numbers: Array, times_ns: Array) -> Array:
    """By iteration. It is zero unless those with detail usually take longer than their neighbours without.

    One rank's detail delays the ranks that wait for it too.
    """
    delay_ns, sizes = np.zeros(len(numbers)), dict[int, int]()
    for record in records[:: len(records) // _MOST_RANKS + 1]:
        for number, (_, size, _) in record.detailed.get(phase, {}).items():
            sizes[number] = max(size, sizes.get(number, 0))
    most_ns = {number: ns for number, size in sizes.items() if (ns := most_delay_ns(size / _ROW_BYTES))}
    if not most_ns:
        return delay_ns
    is_detailed = np.isin(numbers, list(most_ns))
    if len(plain := np.flatnonzero(~is_detailed)) <= _NEIGHBOURS:
        return delay_ns
    rows = np.flatnonzero(is_detailed)
    rows = rows[plain.searchsorted(rows - _FURTHEST) < plain.searchsorted(rows + _FURTHEST, "right")]
    usual_ns = np.interp(rows, plain, running_median(times_ns[plain], _NEIGHBOURS))
    more_ns = np.clip(times_ns[rows] - usual_ns, 0, [most_ns[number] for number in numbers[rows].tolist()])
    if len(rows) and (typical_ns := lower_median(more_ns, axis=0)) > _LEAST_SHARE * np.median(usual_ns):
        delay_ns[rows] = np.minimum(more_ns, 2 * typical_ns)  # the job's own pauses may fall on these too
    return delay_ns
