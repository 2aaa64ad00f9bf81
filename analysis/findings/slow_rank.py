"""Ranks that keep doing more work than the ranks like them: a slow device or host, slow data, or more tokens."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, correlation, longest_run, lower_median, spread
from rankprof.analysis.findings.case import LEAST_SLOWDOWN, Case, Finding
from rankprof.analysis.findings.inside import Inside, look_inside
from rankprof.analysis.health import typical_health
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import MODEL, OCCASIONAL, Comparison, compare_summaries, numbers_of
from rankprof.analysis.timings import FEWEST_ITERATIONS
from rankprof.schema import DATA, Health

_LEAST_EXCESS = 0.03  # of the iteration
_STANDARD_ERRORS = 6
_SUMMARIES_COMPARED = 200_000  # iterations times ranks


class SlowRank(NamedTuple):
    worst: int
    part: str
    work_ns: float  # the worst's, in that part
    peers_ns: float
    excess_ns: float  # over all parts
    waiting_ns: float | None
    peers_waiting_ns: float | None
    iterations: tuple[int, int] | None  # the first and last, if it is slow only between them
    host: str | None  # if these are all the ranks of one host
    stage: int | None
    inside: str | None  # the span or module that holds most of the excess
    held_up_by: str | None  # `host` or `device`
    tokens: float | None
    peers_tokens: float | None
    next_in_line: list[int]
    health: Health | None
    peer_health: Health | None


class _Slow(NamedTuple):
    position: int
    excess_ns: float
    rows: slice


def find(case: Case) -> Iterator[Finding]:
    series = case.series
    found = None if case.work is None else _judge(case, case.work.comparison, replay=True)
    if found is None and len(series) > 2 * len(case.sample) and len(series) >= FEWEST_ITERATIONS:
        # Detail may have missed a rank that turned slow lately.
        rows = slice(-max(_SUMMARIES_COMPARED // len(series.ranks), 2 * FEWEST_ITERATIONS), None)
        found = _judge(
            case, compare_summaries(series, case.sample.stages, case.parts_without_waits, rows), replay=False
        )
    if found is not None:
        yield found


def _judge(case: Case, comparison: Comparison, replay: bool) -> Finding | None:
    by_kind = comparison.own_ns - comparison.typical_ns
    by_kind[:, :, numbers_of(OCCASIONAL)] = 0
    tokens = _tokens(case, comparison)
    slow = sorted(
        _slow(by_kind.sum(axis=2) - _due_to_tokens(comparison, tokens), comparison.time_ns),
        key=lambda each: -each.excess_ns,
    )
    # Whether a rank that is slow throughout costs anything, the replay has said.
    if not slow or (not replay and case.work is not None and slow[0].rows == slice(0, len(by_kind))):
        return None
    worst = slow[0]
    blamed = [each for each in slow if each.excess_ns >= worst.excess_ns / 2]
    positions = [each.position for each in blamed]
    slowdown = _slowdown(case, comparison, blamed, replay)
    share = comparison.time_ns[worst.rows].sum() / comparison.time_ns.sum()
    if slowdown is not None and 1 - 1 / slowdown < share * (1 - 1 / LEAST_SLOWDOWN):
        return None
    case.slow_ranks += positions
    evidence = _evidence(case, comparison, by_kind, tokens, slow, positions, replay)
    kind = "data_loading" if evidence.part == DATA else "uneven_work" if _has_more_to_do(evidence) else "slow_rank"
    return Finding(kind, case.ranks_at(positions), slowdown, evidence)


def _tokens(case: Case, comparison: Comparison) -> Array:
    return case.series.column("tokens")[np.searchsorted(case.series.numbers, comparison.numbers)]


def _due_to_tokens(comparison: Comparison, tokens: Array) -> Array | float:
    """The part of each excess that comes and goes with the rank's tokens."""
    if np.isnan(tokens).any():
        return 0.0
    work_ns = comparison.own_ns[:, :, numbers_of(MODEL)].sum(axis=2)
    work_ns, varying = work_ns - work_ns.mean(axis=0), tokens - tokens.mean(axis=0)
    if correlation(work_ns, varying) < 0.7:
        return 0.0
    ahead = tokens - lower_median(tokens, axis=1)[:, None]
    # A lead that chance cannot explain stays, to be named as the rank's own.
    lasting = np.abs(ahead.mean(axis=0)) > _STANDARD_ERRORS * ahead.std(axis=0) / np.sqrt(len(ahead))
    due_ns: Array = (ahead - ahead.mean(axis=0) * lasting) * np.sum(work_ns * varying) / np.sum(varying**2)
    return due_ns


def _slow(excess_ns: Array, time_ns: Array) -> Iterator[_Slow]:
    count = len(excess_ns)
    centred = excess_ns - excess_ns.mean(axis=1, keepdims=True)
    # From one iteration to the next, so that a rank's turning slow is not taken for noise.
    noise_ns = spread(np.diff(centred, axis=0))
    least_ns = _LEAST_EXCESS * float(np.median(time_ns))
    usual_ns = np.median(excess_ns, axis=0)
    throughout = (usual_ns > max(least_ns, _STANDARD_ERRORS * noise_ns / np.sqrt(count), noise_ns)) & (
        (excess_ns > usual_ns / 3).mean(axis=0) >= 0.8
    )
    clear = excess_ns > max(2 * least_ns, 4 * noise_ns)
    for position in np.flatnonzero(throughout | (clear.sum(axis=0) >= FEWEST_ITERATIONS)).tolist():
        rows = slice(0, count) if throughout[position] else longest_run(clear[:, position])
        if rows.stop - rows.start >= FEWEST_ITERATIONS:
            yield _Slow(position, float(np.median(excess_ns[rows, position])), rows)


def _slowdown(case: Case, comparison: Comparison, blamed: list[_Slow], replay: bool) -> float | None:
    totals_ns = comparison.own_ns.copy()
    steady = [kind for kind in range(len(KINDS)) if kind not in numbers_of(OCCASIONAL)]
    for position, _, rows in blamed:
        totals_ns[rows, position, steady] = comparison.typical_ns[rows, position, steady]
    if replay and case.work is not None:
        return case.slowdown(case.work.scaled_to(totals_ns))
    # With no replay, the iterations themselves must show the loss.
    saved_ns = (comparison.own_ns - totals_ns).sum(axis=2).max(axis=1)
    rows, time_ns = blamed[0].rows, comparison.time_ns
    others = np.delete(time_ns, rows)
    if len(others) >= FEWEST_ITERATIONS:
        saved_ns = np.minimum(saved_ns, np.maximum(time_ns - np.median(others), 0))
    elif case.sample.stages.any():
        return None
    return float(time_ns.sum() / max(time_ns.sum() - saved_ns.sum(), 1))


def _evidence(
    case: Case,
    comparison: Comparison,
    by_kind: Array,
    tokens: Array,
    slow: list[_Slow],
    blamed: list[int],
    replay: bool,
) -> SlowRank:
    position, excess_ns, rows = slow[0]
    stages, numbers = case.sample.stages, comparison.numbers[rows].tolist()
    kind = int(np.argmax(np.median(by_kind[rows, position], axis=0)))
    peers = [each for each in np.flatnonzero(stages == stages[position]).tolist() if each not in blamed] or [position]
    peer = peers[int(np.argsort(by_kind[rows][:, peers].sum(axis=(0, 2)))[len(peers) // 2])]
    waiting_ns = np.median(case.sample.waiting_ns[rows], axis=0) if replay else None
    inside = look_inside(case.series, position, peer, numbers, excess_ns) if replay else Inside(None, None)
    own_tokens, peers_tokens = tokens[rows, position].mean(), np.median(tokens[rows][:, peers].mean(axis=0))
    return SlowRank(
        worst=case.series.ranks[position],
        part=KINDS[kind],
        work_ns=float(np.median(comparison.own_ns[rows, position, kind])),
        peers_ns=float(np.median(comparison.typical_ns[rows, position, kind])),
        excess_ns=excess_ns,
        waiting_ns=None if waiting_ns is None else float(waiting_ns[position]),
        peers_waiting_ns=None if waiting_ns is None else float(np.median(waiting_ns[peers])),
        iterations=None if len(numbers) == len(by_kind) else (numbers[0], numbers[-1]),
        host=_whole_host(case, blamed),
        stage=int(stages[position]) if stages.any() else None,
        inside=inside.name,
        held_up_by=inside.held_up_by,
        tokens=None if np.isnan(own_tokens) else float(own_tokens),
        peers_tokens=None if np.isnan(peers_tokens) else float(peers_tokens),
        next_in_line=case.ranks_at(each.position for each in slow if each.position not in blamed),
        health=typical_health(case.series.records[position], case.series.phase, numbers[0], numbers[-1]),
        peer_health=typical_health(case.series.records[peer], case.series.phase, numbers[0], numbers[-1]),
    )


def _whole_host(case: Case, blamed: list[int]) -> str | None:
    hosts = [record.header.host for record in case.series.records]
    sizes, own = collections.Counter(hosts), {hosts[position] for position in blamed}
    return min(own) if len(own) == 1 and len(sizes) > 1 and 1 < len(blamed) >= 0.75 * sizes[min(own)] else None


def _has_more_to_do(evidence: SlowRank) -> bool:
    """Attention's work goes with the square of a sequence's length, and nothing's goes faster."""
    if not evidence.tokens or not evidence.peers_tokens:
        return False
    more = evidence.tokens / evidence.peers_tokens
    return more > 1.02 and evidence.work_ns <= 1.05 * more**2 * evidence.peers_ns
