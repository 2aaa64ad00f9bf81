"""Ranks that keep doing more work than the ranks like them: a slow device or host, slow data, or more tokens."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.host_time import HostTime
from rankprof.analysis.findings.candidate import (
    LEAST_SLOWDOWN,
    MEAN_COST,
    MEMORY,
    OWN_CORE,
    STEADY_COST,
    Candidate,
    Words,
    move_threads,
)
from rankprof.analysis.findings.case import Case
from rankprof.analysis.findings.data_loading import MORE_WORKERS
from rankprof.analysis.findings.drift import Drift
from rankprof.analysis.findings.excesses import (
    LEAST_OWN_SHARE,
    Excesses,
    excesses_of,
    is_still_slow,
    may_only_be_behind,
)
from rankprof.analysis.findings.health import health_lines, typical_health
from rankprof.analysis.findings.inside import Inside, line_of_excess, look_inside, most_saved_ns
from rankprof.analysis.findings.prefetching import Prefetching, others_wait_for_room_too, prefetching, waits_for_room
from rankprof.analysis.findings.slow_rank_gain import Gain, gain_from
from rankprof.analysis.findings.stretches import Period, Stretch
from rankprof.analysis.findings.uneven_work import BALANCE
from rankprof.analysis.readers.record import Record
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.report import FEWEST_ITERATIONS, Function
from rankprof.analysis.runs.series import Series
from rankprof.analysis.wording import (
    part_name,
    percent_text,
    sentence,
    site_text,
    subject,
    time_text,
)
from rankprof.schema import DATA, Health

_PLAIN_EXCESS = 0.07  # such a rank is named even if other ranks' hiccups hide most of its cost
_NEARLY_BUSY = 0.8  # of the time. Loaders that vary would then keep a rank waiting now and then
_PEERS_MAY_LAG = "If its peers' loaders are nearly as slow, they must be made faster too."
_THREADS_MAY_LAG = "If its peers have such a queue and empty it nearly as slowly, they must be made faster too."
_ADVICE = {
    "host": "Look for other load, CPU limits or extra Python work on its host.",
    "device": "Check its device's clocks, temperature and errors, and move the job off that device.",
    None: "Check its machine for other load or throttling, and look for work that only this rank does.",
}


@dataclasses.dataclass(frozen=True)
class SlowRank(Candidate):
    """Its times are the worst rank's, and medians over the iterations that were compared."""

    worst: int
    parts: list[str]  # that hold much of the excess, with the most first
    work_ns: tuple[float, float]  # in the first of those. Each pair is the rank's and its peers'
    excess_ns: float  # over all parts
    waiting_ns: tuple[float, float] | None
    inputs: tuple[float, float] | None
    unit: str  # of those: `tokens` or `samples`
    host: str | None  # if these are all the ranks of one host
    stage: int | None
    inside: str | None  # the span or module that holds most of the excess
    held_up_by: str | None
    line: Function | None  # at which its host spends that much more than a peer's
    busy_threads: list[str]  # that keep Python's GIL from its training thread
    launching_ns: float  # how much longer than a peer's its device waits for a launching thread, if that is to blame
    next_in_line: list[int]
    elsewhere: dict[str, list[int]]  # those of its ranks that are slow in other parts than the worst one is
    trend_ns: tuple[float, float]  # its excess in the first and in the last third of the iterations
    health: tuple[Health | None, Health | None]
    iteration_ns: float  # the mean of those iterations
    loaders: Prefetching | None  # if it waits for workers or threads that fetch ahead
    period: Period | None = None  # if it is slow only then. The slowdown is then that of those iterations
    scattered: str | None = None  # in which of the iterations, if they are no stretch

    least_slowdown, json_keys = 1.02, ("stage", "part", "host", "held_up_by")

    @property
    def part(self) -> str:
        return self.parts[0]

    @property
    def kind(self) -> str:
        """Attention's work goes with the square of a sequence's length, and nothing's goes faster."""
        more = self.inputs[0] / self.inputs[1] if self.inputs and self.inputs[1] else 0
        has_more_to_do = more > 1.02 and self.work_ns[0] <= 1.05 * more**2 * self.work_ns[1]
        is_data = self.part == DATA or self.loaders is not None
        return "data_loading" if is_data else "uneven_work" if has_more_to_do else "slow_rank"

    @property
    def explains(self) -> set[str]:
        return {*self.parts, *self.elsewhere, *[MEMORY] * (self.kind == "uneven_work")}

    @property
    def weight(self) -> float:
        return (self.slowdown or 1) if self.period is None else self.period.weight_of(self.slowdown or 1)

    def may_cause(self, other: Candidate) -> bool:
        return other.kind == "pipeline_bubble"

    def replaces(self, other: Candidate) -> bool:
        """A rank that turns slow makes every rank's iterations longer."""
        if not isinstance(other, Drift):
            return False
        grows_alike = self.trend_ns[1] - self.trend_ns[0] > (other.change.now_ns - other.change.before_ns) / 3
        return self.period is not None or other.ranks == self.ranks or grows_alike

    def details(self) -> dict[str, Any]:
        period = {} if self.period is None else {"iteration": self.period.first}
        return {**super().details(), **period}

    def why_an_upper_bound(self, case: Case, fixed_ns: float) -> str | None:
        """Outside its period, the hosts and the loaders have shown that they can keep up."""
        if self.period is not None or self.scattered is not None:
            return None
        if self.loaders is not None and self.weight > _NEARLY_BUSY * self.loaders.most_slowdown:
            return _PEERS_MAY_LAG
        return _THREADS_MAY_LAG if waits_for_room(self.line) else super().why_an_upper_bound(case, fixed_ns)

    def whole_ns(self, case: Case) -> float:
        return self.iteration_ns

    def words(self) -> Words:
        be, when, cost = ("is", "are"), "", STEADY_COST
        if self.period is not None:
            be, when, cost = (
                be if self.period.last is None else ("was", "were"),
                f" {self.period.text}",
                self.period.cost,
            )
        elif self.scattered is not None:
            be, when, cost = ("was", "were"), f" in {self.scattered}", MEAN_COST
        alike = sorted(set(self.ranks).difference(*self.elsewhere.values()))
        who, is_one = subject(alike, None if self.elsewhere else self.host, *be), len(alike) == 1
        times = f"{' against '.join(map(time_text, self.work_ns))} on {'its' if is_one else 'their'} peers"
        slow_in = part_name(DATA if self.kind == "data_loading" else self.part)
        problem, advice = sentence(f"{who} slow in {slow_in}{when} ({times})"), _ADVICE[self.held_up_by]
        if self.kind == "uneven_work":
            problem = sentence(
                f"{who} given more {self.unit} than the rest{when} ({part_name(self.part)} takes {times})"
            )
            advice = BALANCE[self.unit]
        elif self.kind == "data_loading":
            advice = f"Check the storage and the data shard of rank {self.worst}."
            advice += f" {MORE_WORKERS}" * (self.part == DATA)
        elif self.held_up_by is not None:
            problem += f" The delay is on {'its' if is_one else 'the'} {self.held_up_by}."
            if self.held_up_by == "device" and self.health[0] is not None and self.health[0].throttled_by:
                advice = (
                    f"Check its device's cooling and power, as it is throttled by {self.health[0].throttled_by[0]}."
                )
        if self.line is not None and self.kind == "slow_rank":
            advice = f"Look at {site_text(*self.line.site)}."
        if self.busy_threads and self.kind == "slow_rank":
            advice = move_threads(self.busy_threads)
        if self.launching_ns and self.kind == "slow_rank":
            advice = f"Look for other load or CPU limits on its host, and {OWN_CORE}"
        location = None if self.line is None or self.kind == "uneven_work" else self.line.site.location
        if self.elsewhere:
            cost += " That counts the other slow ranks too."
        for part, others in self.elsewhere.items():
            advice += " " + sentence(f"{subject(others, None, *be)} slow too, in {part_name(part)}")
        return Words(problem, list(self._evidence()), advice, cost, location)

    def _evidence(self) -> Iterator[str]:
        peers = "its peers" if self.stage is None else f"its peers in stage {self.stage}"
        waits = ""
        if self.waiting_ns is not None and any(self.waiting_ns):
            waits = " It waits {} for communication, and they wait {}.".format(*map(time_text, self.waiting_ns))
        yield f"In a typical iteration, rank {self.worst} works {time_text(self.excess_ns)} longer than {peers}.{waits}"
        if self.period is not None:
            yield from self.period.evidence
        if self.trend_ns[1] > 2 * self.trend_ns[0] and self.trend_ns[1] - self.trend_ns[0] > self.excess_ns / 2:
            yield f"That has grown to {time_text(self.trend_ns[1])} in the last third of the iterations."
        if self.inside is not None:
            yield f"Most of the extra time is in {self.inside}."
        if self.line is not None:
            yield f"Its host spends {time_text(self.line.ns)} more than a peer's at {site_text(*self.line.site)}."
        if self.launching_ns:
            yield f"Its device waits {time_text(self.launching_ns)} more than a peer's for the launching thread."
        if self.loaders is not None:
            yield f"A peer's loader is idle for {percent_text(self.loaders.peers_idle_share)} of the time."
        if self.busy_threads:
            yield "Its training thread mostly waits while those threads run, so they are likely to hold Python's GIL."
        if self.inputs is not None and (self.unit == "tokens" or self.kind == "uneven_work"):
            yield f"It has {self.inputs[0]:,.0f} {self.unit} per iteration, and its peers have {self.inputs[1]:,.0f}."
        if self.health[0] is not None:
            yield from health_lines(self.health[0], self.health[1])
        if self.next_in_line:
            yield sentence(f"{subject(self.next_in_line, None, 'is', 'are')} slow too, by less than half as much")


def judge(case: Case, whole: Case, stretch: Stretch | None) -> SlowRank | None:
    """Compares the ranks over `case`, which holds all the iterations of `whole` or some of them."""
    if (found := excesses_of(case, whole, stretch)) is None:
        return None
    position, time_ns = found.worst, found.comparison.time_ns
    slowdown, iteration_ns = gain_from(case, found.comparison, found.blamed, stretch, bool(found.stages.any()))
    is_plain = found.slow[position] > _PLAIN_EXCESS * np.median(time_ns)
    if slowdown is not None and slowdown < (SlowRank.least_slowdown if is_plain else LEAST_SLOWDOWN):
        return None
    own_host, peer_host = (case.hosts.of(found.series.records[each]) for each in (position, found.peer))
    # Without a replay, only the samples can tell that the peers' hosts are as busy. They also cover more iterations.
    most = case.slowdown_by(most_saved_ns(own_host, peer_host, found.slow[position]))
    if slowdown is not None and most < slowdown:
        own_share = (1 - 1 / most) / (1 - 1 / slowdown)
        if case.work is None:
            if most < LEAST_SLOWDOWN or not is_still_slow(found.excess_ns, time_ns, position, own_share):
                return None
            slowdown = most
        elif own_share < LEAST_OWN_SHARE and found.series.ranks[found.peer] in case.hosts_ahead:
            return None
    if may_only_be_behind(case, found, own_host, peer_host):
        return None
    described = _described(case, found, Gain(slowdown, iteration_ns), own_host, peer_host)
    return None if described and others_wait_for_room_too(whole, described.ranks, described.line) else described


def _described(case: Case, found: Excesses, gain: Gain, own_host: HostTime, peer_host: HostTime) -> SlowRank | None:
    series, stages, comparison, by_kind, excess_ns, slow, tokens, unit = found
    position, peer, blamed, peers = found.worst, found.peer, found.blamed, found.peers
    numbers, more_ns = comparison.numbers.tolist(), np.median(by_kind[:, position], axis=0)
    kinds = [kind for kind in np.argsort(-more_ns).tolist() if more_ns[kind] >= min(more_ns.max(), more_ns.max() / 4)]
    inside = Inside() if case.work is None else look_inside(series, position, peer, numbers, slow[position])
    waiting_ns = None if case.work is None else np.median(case.sample.waiting_ns, axis=0)
    counts = float(tokens[:, position].mean()), float(np.median(tokens[:, peers].mean(axis=0)))
    own_health, peer_health = (
        typical_health(series.records[each], series.phase, numbers[0], numbers[-1]) for each in (position, peer)
    )
    own_ns, typical_ns = (float(np.median(each[:, position, kinds[0]])) for each in comparison[2:])
    parts, own_record = [KINDS[kind] for kind in kinds], series.records[position]
    slowdown, named = gain.slowdown, [series.ranks[each] for each in blamed]
    if (loaders := prefetching(case, [own_record.rank, *named], parts[0])) is not None:
        if loaders.as_slow:
            return None
        slowdown = slowdown and min(slowdown, loaders.most_slowdown)
    launching_ns = own_host.launching_ns - peer_host.launching_ns
    launching_ns = launching_ns if launching_ns > slow[position] / 2 else 0
    line = None if launching_ns else line_of_excess(own_host, peer_host, parts, slow[position])
    elsewhere = collections.defaultdict(list)
    for each in blamed:
        if (part := KINDS[int(np.median(by_kind[:, each], axis=0).argmax())]) not in parts:
            elsewhere[part].append(series.ranks[each])
    busy_threads = _threads_that_hold_it_up(own_record, series.records[peer], own_host, slow[position])
    return SlowRank(
        named,
        slowdown,
        worst=series.ranks[position],
        parts=parts,
        work_ns=(own_ns, typical_ns),
        excess_ns=slow[position],
        waiting_ns=None if waiting_ns is None else (float(waiting_ns[position]), float(np.median(waiting_ns[peers]))),
        inputs=None if np.isnan(counts).any() else counts,
        unit=unit,
        host=_whole_host(case.everyone, [series.records[each].header.host for each in blamed]),
        stage=int(stages[position]) if stages.any() else None,
        inside=inside.name,
        held_up_by="host" if (line or launching_ns) and own_record.device != "cpu" else inside.held_up_by,
        line=None if busy_threads else line,  # a thread waits for the GIL at whichever line it is on
        busy_threads=busy_threads,
        launching_ns=launching_ns,
        next_in_line=[series.ranks[each] for each in slow if each not in blamed],
        elsewhere=dict(elsewhere),
        trend_ns=_trend_ns(excess_ns[:, position], comparison.numbers),
        health=(own_health, peer_health),
        iteration_ns=gain.iteration_ns,
        loaders=loaders,
    )


def _trend_ns(excess_ns: Array, numbers: Array) -> tuple[float, float]:
    """The thirds are those of the run, since its first iterations have most of the detail."""
    third = np.ptp(numbers) / (3 if len(numbers) >= 3 * FEWEST_ITERATIONS else 1)
    early, late = numbers <= numbers[0] + third, numbers >= numbers[-1] - third
    return float(np.median(excess_ns[early])), float(np.median(excess_ns[late]))


def _threads_that_hold_it_up(own: Record, peer: Record, host: HostTime, excess_ns: float) -> list[str]:
    """Its busy threads, if its peer has none, and half of its excess is waiting at lines that take no lock."""
    threads = own.texts("busy_threads")
    if not threads or peer.texts("busy_threads"):
        return []
    waits = (each for each in host if each.waits_for_gil)
    return list(threads) if sum(each.exposed_ns for each in waits) > excess_ns / 2 else []


def _whole_host(everyone: Series, hosts: list[str]) -> str | None:
    sizes = collections.Counter(record.header.host for record in everyone.records)
    return hosts[0] if len(set(hosts)) == 1 and len(sizes) > 1 and 1 < len(hosts) >= 0.75 * sizes[hosts[0]] else None
