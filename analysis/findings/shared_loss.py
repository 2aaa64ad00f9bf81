"""What a job would gain from removing idle time that its ranks have alike."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.findings.case import SHARED, Case
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import Work, numbers_of

_FEWEST_FOR_WAITING = 8  # replayed iterations
_PLAINLY_MORE = 1.7  # times the median
_LEAST_SHARE = 0.2  # of a part


def shared_loss(case: Case, lost_ns: dict[int, dict[str, float]]) -> tuple[float, float]:
    """Given what some ranks lose in each part, gives what they lose alike, and the time that the job would save.

    What one rank loses beyond the rest of its stage is a slow rank's to explain. The losses must be those of iterations
    that no hypervisor paused.
    """
    own_ns = np.array([[own.get(kind, 0) for kind in KINDS] for own in lost_alike(case, lost_ns).values()])
    stages = np.array([case.stage_by_rank[rank] for rank in lost_ns])
    shared_ns = {stage: own_ns[stages == stage].mean(axis=0) for stage in np.unique(stages).tolist()}
    mean_ns = float(np.mean([each.sum() for each in shared_ns.values()]))
    if case.work is None or not mean_ns:
        return mean_ns, mean_ns * case.stretch_by_steal
    if len(shared_ns) == 1:
        # At worst, no two ranks lose their time at once.
        with_waiting = min(len(case.everyone.ranks), _with_waiting(case, case.work, *shared_ns.values()))
        return mean_ns, mean_ns * with_waiting * case.stretch_by_steal
    # In a pipeline, one stage's loss may be hidden, or be passed on to all the others.
    of_rank_ns = dict(zip(lost_ns, own_ns))
    replayed = zip(case.series.ranks, case.sample.stages.tolist())
    by_rank_ns = np.array([of_rank_ns.get(rank, shared_ns.get(stage, 0 * own_ns[0])) for rank, stage in replayed])
    shares = np.clip(by_rank_ns / np.maximum(np.average(case.work.own_ns, 0, case.sample.weights), 1), 0, 1)
    slowdown = case.slowdown(case.work.scaled_to(case.work.own_ns * (1 - shares)), faster_hosts=range(len(shares)))
    return mean_ns, case.mean_ns * (1 - 1 / slowdown)


def lost_alike(case: Case, lost_ns: dict[int, dict[str, float]]) -> dict[int, dict[str, float]]:
    """Each rank's losses by part, less what it loses beyond the rest of its stage."""
    stages = np.array([case.stage_by_rank[rank] for rank in lost_ns])
    totals_ns = np.array([sum(own.get(kind, 0) for kind in KINDS) for own in lost_ns.values()])
    kept = np.ones(len(lost_ns))
    for members in (stages == stage for stage in np.unique(stages)):
        kept[members] = _shared_ns(totals_ns[members]) / np.maximum(totals_ns[members], 1)
    return {
        rank: {part: ns * share for part, ns in own.items()}
        for (rank, own), share in zip(lost_ns.items(), kept.tolist())
    }


def waits_in_ns(case: Case, part: str, rest_ns: float) -> Array:
    """By iteration and rank: a part's time beyond `rest_ns`."""
    waits_ns: Array = np.maximum(np.nan_to_num(case.series.part_ns(part)) - rest_ns, 0)
    return waits_ns


def saved_without_ns(case: Case, work: Work, part: str, rest_ns: float, positions: Array) -> float:
    """What the job would save if a part took those ranks no more than `rest_ns`.

    Long waits may be rare, so they come from all iterations. The replay says how much of a wait the job loses.
    """
    totals_ns, kind = work.own_ns.copy(), KINDS.index(part)
    totals_ns[:, positions, kind] = np.minimum(totals_ns[:, positions, kind], rest_ns)
    slowdown = case.slowdown(work.scaled_to(totals_ns), faster_hosts=range(len(case.series.ranks)))
    return case.saved_by_ns(slowdown) * case.scale_to_all(waits_in_ns(case, part, rest_ns)[:, positions].max(axis=1))


def _shared_ns(own_ns: Array) -> Array:
    """It is by rank. One that is far beyond the median is a slow rank, whose cost is all that it has beyond that."""
    typical_ns = np.maximum(lower_median(own_ns, axis=0), 1)
    shared_ns: Array = typical_ns * np.interp(own_ns / typical_ns, [0, SHARED, _PLAINLY_MORE], [0, SHARED, 1])
    return shared_ns


def _with_waiting(case: Case, work: Work, lost_ns: Array) -> float:
    """Where a loss varies, each iteration waits for the rank that loses most. This is that over the mean loss."""
    if len(case.sample) < _FEWEST_FOR_WAITING:
        return 1
    if case.hosts_ahead:
        return _with_hosts_ahead(case, work)
    means_ns = np.average(work.own_ns, 0, case.sample.weights)  # by rank and kind
    # A rank that is always much slower keeps what it has beyond the others.
    shared_ns = _shared_ns(means_ns)
    shares = np.minimum(1, lost_ns / np.maximum(shared_ns.mean(axis=0), 1)) * shared_ns / np.maximum(means_ns, 1)
    # A part loses that share of its mean. It may lose more of its variation, if that is the host's.
    of_variation, hosts = shares.copy(), case.sampled_hosts.values()
    kinds = [at for at in numbers_of(tuple(case.parts_without_waits)) if shares[:, at].max() > _LEAST_SHARE]
    for at in kinds if hosts else ():
        idle_share = np.median([host.idle_share_of_variation(KINDS[at]) for host in hosts])
        of_variation[:, at] = np.maximum(shares[:, at], idle_share * shared_ns[:, at] / np.maximum(means_ns[:, at], 1))

    def fixed_ns(own_ns: Array, at: slice | list[int]) -> Array:
        removed_ns = (means_ns * shares)[:, at] + (own_ns - means_ns[:, at]) * of_variation[:, at]
        left_ns: Array = np.maximum(own_ns - removed_ns, 0)
        return left_ns

    saved_ns = case.saved_ns(work.scaled_to(fixed_ns(work.own_ns, slice(None))))
    if kinds:  # the longest delays are rare, so the replayed iterations may have too few or too many
        own_ns = np.stack([np.nan_to_num(case.series.part_ns(KINDS[at])) for at in kinds], axis=2)
        less_waiting_ns = _waiting_ns(own_ns) - _waiting_ns(fixed_ns(own_ns, kinds))
        saved_ns += less_waiting_ns.mean() - np.average(less_waiting_ns[case.sample.rows], 0, case.sample.weights)
    return max(1, saved_ns / max(float((means_ns * shares).sum(axis=1).mean()), 1))


def _waiting_ns(own_ns: Array) -> Array:
    """By iteration: how long the mean rank waits for the last. `own_ns` is by iteration, rank and kind."""
    totals_ns = own_ns.sum(axis=2)
    waiting_ns: Array = totals_ns.max(axis=1) - totals_ns.mean(axis=1)
    return waiting_ns


def _with_hosts_ahead(case: Case, work: Work) -> float:
    """Like hosts also wait for whichever takes longest. No rank can go faster than the busiest device, though."""
    sample, hosts = case.sample, case.undisturbed_hosts
    at = [position for position, rank in enumerate(case.series.ranks) if rank in hosts]
    ranks, mean_ns = [case.series.ranks[position] for position in at], case.mean_ns / case.stretch_by_steal
    scale = mean_ns / case.measured_ns
    own_ns, waiting_ns = (
        scale * np.average(each, 0, sample.weights)[at] for each in (work.own_ns.sum(axis=2), sample.waiting_ns)
    )
    busiest_ns = (own_ns - [hosts[rank].idle_ns for rank in ranks]).max()
    most_ns = max(0, mean_ns - busiest_ns - min(waiting_ns.min(), sample.mean_wire_ns))
    lost_ns = np.array([case.sampled_hosts[rank].idle_ns for rank in ranks])
    typical_ns = lower_median(lost_ns, axis=0)
    shared_ns, loses = np.minimum(lost_ns, SHARED * typical_ns), SHARED * lost_ns >= typical_ns
    hosts_ns = work.hidden.host_ns[:, at][:, loses]
    spread_ns = np.average(hosts_ns.max(axis=1) - hosts_ns.mean(axis=1), 0, sample.weights)
    saved_ns = shared_ns[loses].mean() + spread_ns * (shared_ns == lost_ns).all()
    return float(min(saved_ns, most_ns) / max(shared_ns.mean(), 1))
