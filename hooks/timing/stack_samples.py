"""An iteration's stack samples, from when they are taken until they are written."""

from __future__ import annotations

from typing import NamedTuple

from rankprof.hooks.timing.marks import Mark
from rankprof.schema import PAUSED, PYTHON, Frame, StackSample

MAY_READ = "may read"  # a cause that is written as `PYTHON`


class TakenSample(NamedTuple):
    at_ns: int
    ns: int  # the time before it that it stands for
    is_late: bool  # it stands for several periods, as when one call held Python's lock all through them
    edge: Mark  # at which its part began. The part may yet turn out to be an evaluation's
    stack: tuple[Frame, ...]
    cause: str
    is_idle: bool | None
    cpu_ns: int | None
    loader_idle_share: float
    starved_at: Mark | None = None  # the last edge that an idle device had passed, if it had yet to be given `edge`


def finished(samples: list[TakenSample], least_lag_ns: int | None) -> list[StackSample]:
    """`least_lag_ns` is the device's clock less the host's, at the edge where the device was least behind."""
    return [
        StackSample(
            each.stack,
            each.edge.part,
            PYTHON if each.cause is MAY_READ else each.cause,
            each.ns,
            _idle_ns(each, least_lag_ns),
            each.cpu_ns,
            round(each.loader_idle_share * each.ns),
            None if each.starved_at is None or each.starved_at.part is PAUSED else each.starved_at.part,
        )
        for each in list(samples)
        if each.edge.part is not PAUSED
    ]


def _idle_ns(sample: TakenSample, least_lag_ns: int | None) -> int | None:
    """A late sample sees only the end of its time. The device was busy at least until it reached the part's edge."""
    if not sample.is_idle:
        return None if sample.is_idle is None else 0
    reached_ns = sample.edge.on_device()
    if not sample.is_late or reached_ns is None or least_lag_ns is None:
        return sample.ns
    return min(sample.ns, max(0, sample.at_ns - (reached_ns - least_lag_ns)))
