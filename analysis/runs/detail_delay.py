"""By how much detail lengthens an iteration, as seen against its neighbours. It takes no reading of the detail."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.arrays import Array, lower_median, running_median
from rankprof.analysis.readers.record import Record

_MOST_NS_PER_BYTE = 2000  # of a detail line. A row has about 64 bytes, and takes the host 40 to 80 microseconds
_FEWEST_BYTES = 10_000  # the delay from less cannot be told from noise
_NEIGHBOURS, _FURTHEST = 2, 3  # iterations without detail: how many on each side, and how far off the nearest may be
_LEAST_SHARE = 0.05  # of an iteration
_MOST_RANKS = 64


def detail_delay_ns(records: list[Record], phase: str, numbers: Array, times_ns: Array) -> Array:
    """By iteration. It is zero unless those with detail usually take longer than their neighbours without.

    One rank's detail delays the ranks that wait for it too.
    """
    delay_ns, sizes = np.zeros(len(numbers)), dict[int, int]()
    for record in records[:: len(records) // _MOST_RANKS + 1]:
        for number, (_, size, _) in record.detailed.get(phase, {}).items():
            sizes[number] = max(size, sizes.get(number, 0))
    most_ns = {number: size * _MOST_NS_PER_BYTE for number, size in sizes.items() if size >= _FEWEST_BYTES}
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
