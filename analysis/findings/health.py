"""The condition of a slow rank's host and device, beside a peer's."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator
from typing import Any

from rankprof.analysis.readers.record import Record
from rankprof.analysis.wording import joined
from rankprof.schema import Health

_DEVICE = {"clock_mhz": "{:.0f} MHz", "temperature_c": "{:.0f} C", "power_w": "{:.0f} W"}
_HOST = {"host_cpu_percent": "{:.0f}% of its CPU", "host_memory_percent": "{:.0f}% of its memory"}


def typical_health(record: Record, phase: str, first: int, last: int) -> Health | None:
    """The medians of the latest readings, as far as they fall in those iterations."""
    table = record.phases[phase]
    start, end = (table.iteration(table.row_of(number) or 0) for number in (first, last))
    readings = [each for each in record.health if start.at_ns <= each.at_ns <= end.at_ns + end.host_ns]
    if not readings:
        return None
    known = ([value for value in column if value is not None] for column in list(zip(*readings))[:-1])
    medians: list[Any] = [statistics.median_low(values) if values else None for values in known]
    reasons = collections.Counter(reason for each in readings for reason in each.throttled_by)
    return Health(*medians)._replace(
        throttled_by=tuple(name for name, count in reasons.items() if 2 * count >= len(readings))
    )


def health_lines(own: Health, peer: Health | None) -> Iterator[str]:
    def readings(health: Health | None, forms: dict[str, str]) -> str:
        values = ((form, getattr(health, name, None)) for name, form in forms.items())
        return joined([form.format(value) for form, value in values if value is not None])

    for noun, verb, forms in (("device", "runs at", _DEVICE), ("host", "uses", _HOST)):
        if known := readings(own, forms):
            theirs = readings(peer, forms)
            yield f"Its {noun} {verb} {known}." + f" A peer's {verb} {theirs}." * bool(theirs)
    if own.throttled_by:
        yield f"Its device is throttled by {' and '.join(own.throttled_by)}."
