"""A phase's step time, and the parts and rates that follow from it."""

from __future__ import annotations

import collections
import re
import statistics
from typing import NamedTuple

import numpy as np

from rankprof.analysis.figures.details import PhaseDetail
from rankprof.analysis.figures.peak_flops import peak_flops_per_s
from rankprof.analysis.figures.rings import extremes
from rankprof.analysis.figures.throughput import job_count
from rankprof.analysis.figures.timings import Timings
from rankprof.analysis.figures.totals import PhaseTotals
from rankprof.analysis.report import (
    FEWEST_ITERATIONS,
    GAP_TO_SLOWEST,
    UNMEASURED,
    Part,
    Phase,
    RankTimes,
    Steps,
    Straggler,
)
from rankprof.analysis.runs.detection import coordinates_of
from rankprof.analysis.runs.run import Run
from rankprof.schema import ALL_PARTS, COUNTS, DATA, DECODE, DENOISING, GENERATION, GRAPH, OTHER, PARTS, PREFILL


class Measured(NamedTuple):
    timings: Timings
    totals: dict[int, PhaseTotals]  # by rank, over the same iterations; it is empty if those are not to be had


def phase_of(run: Run, name: str, measured: Measured, details: dict[int, PhaseDetail]) -> Phase:
    timings, facts = measured.timings, run.phase_facts.get(name, {})
    count, step_ns = len(timings.places), timings.step_ns
    records = {record.rank: record for record in run.records}
    loads_data = any(records[rank].loads_data(name) for rank in timings.ranks)
    ranks = {
        rank: _rank_times(
            int(records[rank].phases[name].numbers[-1]),
            ns / count,
            measured.totals[rank],
            details.get(rank),
            loads_data,
        )
        for rank, ns in zip(timings.ranks, timings.by_rank_ns)
        if count and measured.totals
    }
    counts = {each: job_count(run, each, {rank: own.counts[each] for rank, own in ranks.items()}) for each in COUNTS}
    if any(own.counts["hardware_flops"] is not None for own in ranks.values()) and not counts["hardware_flops"]:
        counts["flops"] = counts["hardware_flops"] = None  # some rank's are unknown, or nothing was multiplied
    whole_ns = None if any(each.calls_overlap(name) for each in run.records) else step_ns  # of all the work
    rates = {each: None if total is None or not whole_ns else total / whole_ns * 1e9 for each, total in counts.items()}
    peak = peak_flops_per_s(map(records.__getitem__, ranks), name, run.peak_tflops) if rates["flops"] else None
    mfu, hfu = (peak and rate and rate / peak for rate in (rates["flops"], rates["hardware_flops"]))
    waiting_ns = np.array([own.whole.waiting_ns for own in ranks.values()], float)
    dtype = facts.get("dtype")
    return Phase(
        name,
        given_name=str(facts.get("name", name)),
        dtype=dtype if isinstance(dtype, str) and re.fullmatch(r"\w{1,30}", dtype) else None,
        iterations=count,
        gated=timings.gated,
        unheard=run.unheard_in(name),
        step_ns=step_ns,
        slowest=timings.slowest,
        parts=_mean_parts(list(ranks.values()), step_ns or 0),
        counts=counts,
        rates=rates,
        mfu=mfu,
        hfu=hfu,
        steps=_steps(ranks, counts),
        ranks=ranks,
        waiting=None if np.isnan(waiting_ns).any() else extremes(list(ranks), waiting_ns),
        straggler=None if run.unheard_in(name) else _straggler(run, ranks, details, step_ns or 0),
    )


def _steps(ranks: dict[int, RankTimes], counts: dict[str, float | None]) -> Steps | None:
    stepping = [own for own in ranks.values() if own.counts["steps"] and own.parts]
    if not stepping or not (steps := counts["steps"]):
        return None
    generation_ns, prefill_ns, decode_ns, denoising_ns = (
        statistics.fmean(own.parts[part].ns for own in stepping) for part in (GENERATION, PREFILL, DECODE, DENOISING)
    )
    share = statistics.fmean(own.stepping_share for own in stepping)  # an inference job may make other calls too
    if denoising_ns:
        return Steps(DENOISING, steps / share, None, denoising_ns / steps)
    if prefill_ns:  # it gives the first token
        each_ns = decode_ns / (steps - share) if round(steps / share, 6) > 1 else None
        return Steps(GENERATION, steps / share, prefill_ns / share, each_ns)
    return Steps(GENERATION, steps, None, generation_ns / steps) if generation_ns else None


def _part(ns: float, waiting_ns: float | None) -> Part:
    return Part(ns, waiting_ns, None if waiting_ns is None else ns - waiting_ns)


def _rank_times(
    last: int, time_ns: float, totals: PhaseTotals, detail: PhaseDetail | None, loads_data: bool
) -> RankTimes:
    """Detail gives the share of each part that is waiting, so work and waiting always sum to the time."""
    parts_ns = {part: totals.sums[f"{part}_us"] * 1000 / totals.count for part in PARTS if loads_data or part != DATA}
    unmeasured_ns = totals.without_parts_ns / totals.count
    parts_ns[OTHER] = time_ns - unmeasured_ns - sum(parts_ns.values())
    parts_ns.update({UNMEASURED: unmeasured_ns} if unmeasured_ns else {})
    shares = detail and _waiting_shares(detail, parts_ns, totals.count)
    parts = {part: _part(ns, ns * shares.get(part, shares[OTHER]) if shares else None) for part, ns in parts_ns.items()}
    whole = _part(time_ns, sum(each.waiting_ns or 0 for each in parts.values()) if shares else None)
    has_parts = totals.lacking[f"{DATA}_us"] < totals.count
    counts, stepping_share = {name: totals.mean(name) for name in COUNTS}, 1 - totals.lacking["steps"] / totals.count
    return RankTimes(last, whole, parts if has_parts else {}, counts, stepping_share)


def _waiting_shares(detail: PhaseDetail, parts_ns: dict[str, float], iterations: int) -> dict[str, float]:
    """Detail leaves the job's work as it is. So where our delay adds no time, an iteration without detail waits."""
    without_detail = max(0, 1 - detail.sampled / iterations)
    shares, sampled = {}, zip(ALL_PARTS, detail.waiting_shares or (), detail.parts_ns, detail.delays_ns)
    for part, share, sampled_ns, delay_ns in sampled:
        added_ns = min(max(sampled_ns - parts_ns.get(part, sampled_ns), 0), detail.own_ns)
        undelayed = (share * sampled_ns + without_detail * delay_ns - added_ns) / max(sampled_ns - added_ns, 1)
        shares[part] = min(max(undelayed, 0), 1) if detail.own_ns else share
    return shares


def _mean_parts(ranks: list[RankTimes], step_ns: float) -> dict[str, Part]:
    if not any(each.parts for each in ranks):
        return {}
    by_name = collections.defaultdict(list)
    for each in ranks:
        for name, part in (each.parts or {UNMEASURED: each.whole}).items():
            by_name[name].append(part)
    has_waiting = all(each.whole.waiting_ns is not None for each in ranks)
    sums_ns = {name: np.array(parts, float).sum(axis=0) / len(ranks) for name, parts in by_name.items()}
    means = {name: _part(float(ns[0]), float(ns[1]) if has_waiting else None) for name, ns in sums_ns.items()}
    gap_ns = step_ns - statistics.fmean(each.whole.ns for each in ranks)
    return {**means, GAP_TO_SLOWEST: Part(gap_ns, None, None)} if gap_ns >= 1 else means


def _straggler(
    run: Run, ranks: dict[int, RankTimes], details: dict[int, PhaseDetail], step_ns: float
) -> Straggler | None:
    """Ranks that wait for each other all take the same time, so only their work can tell. It cannot where they may
    wait inside kernels or graphs.
    """
    if run.hides_waiting or any(
        each.whole.work_ns is None or (GRAPH in each.parts and each.parts[GRAPH].ns) for each in ranks.values()
    ):
        return None
    stages: dict[int | None, list[int]] = collections.defaultdict(list)
    for record in run.records:
        stages[coordinates_of(record).get("pp")] += [record.rank] * (record.rank in ranks)
    found = []
    for members in (each for each in stages.values() if len(each) > 1):
        latest = [dict(details[rank].latest_work_ns) for rank in members]
        shared = list(set.intersection(*map(set, latest)))
        times_ns = np.array([ranks[rank].whole for rank in members])
        second, first = np.argsort(times_ns[:, 2])[-2:]
        wins = sum(latest[first][number] == max(own[number] for own in latest) for number in shared)
        is_clear = times_ns[first, 2] - times_ns[second, 2] > 0.05 * step_ns
        if is_clear and len(shared) >= FEWEST_ITERATIONS and wins >= 0.8 * len(shared):
            others = Part(*np.median(np.delete(times_ns, first, axis=0), axis=0).tolist())
            found.append(Straggler(members[first], ranks[members[first]].whole, others))
    return max(found, key=lambda each: (each.own.work_ns or 0) - (each.others.work_ns or 0), default=None)
