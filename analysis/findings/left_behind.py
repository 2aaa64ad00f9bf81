"""Two common ways for one rank to leave its peers waiting: its data ends early, or it never gets to training."""

from __future__ import annotations

from rankprof.analysis.runs.rank_status import CUT_OFF, RankStatus
from rankprof.schema import CRASHED, OUT_OF_MEMORY, WAITS_FOR_PEERS

OUT_OF_DATA, LATE_START = "out_of_data", "late_start"  # a hang's `cause`
_LONG_WAIT_NS = 3 * 10**9


def out_of_data(every: list[RankStatus]) -> list[RankStatus]:
    """The ranks whose training data has ended after fewer batches than a peer has been given."""
    positions = [(one, one.position) for one in every if one.position is not None]
    most = max((position.batches or 0 for _, position in positions), default=0)
    return [one for one, position in positions if position.data_ended and (position.batches or 0) < most]


def waiting_at_start(every: list[RankStatus]) -> list[RankStatus]:
    """The ranks that have waited long for their peers, if none has ended an iteration or failed on its own."""
    if any(
        one.kind in (CRASHED, OUT_OF_MEMORY) or any(table.timed.any() for table in one.record.phases.values())
        for one in every
    ):
        return []
    if any(one.kind == CUT_OFF for one in every) and not any(one.timed_out for one in every):
        return []  # a peer has died
    return [
        one
        for one in every
        if one.kind == CUT_OFF
        or (one.position and one.position.idle_ns >= _LONG_WAIT_NS and any(map(WAITS_FOR_PEERS.search, one.stack[-1:])))
    ]


def late_for_the_start(every: list[RankStatus]) -> list[RankStatus]:
    waiting = {one.rank for one in waiting_at_start(every)}
    return [one for one in every if waiting and one.rank not in waiting and one.record.fact("starting", bool)]
