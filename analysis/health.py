"""The condition of a rank's host and device during some iterations."""

from __future__ import annotations

import bisect
import collections
import statistics
from typing import Any

from rankprof.analysis.record import Record
from rankprof.schema import Health


def typical_health(record: Record, phase: str, first: int, last: int) -> Health | None:
    """The medians of the latest readings, as far as they fall in those iterations."""
    columns = record.summaries.phases[phase]
    start, end = (min(bisect.bisect_left(columns["number"], number), len(columns) - 1) for number in (first, last))
    start_ns, end_ns = columns["at_us"][start] * 1000, columns["at_us"][end] * 1000 + columns["host_ns"][end]
    readings = [each for each in record.health if start_ns <= each.at_ns <= end_ns]
    if not readings:
        return None
    known = ([value for value in column if value is not None] for column in list(zip(*readings))[:-1])
    medians: list[Any] = [statistics.median_low(values) if values else None for values in known]
    reasons = collections.Counter(reason for each in readings for reason in each.throttled_by)
    return Health(*medians)._replace(
        throttled_by=tuple(name for name, count in reasons.items() if 2 * count >= len(readings))
    )
