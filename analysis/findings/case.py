"""What the finders are given: one phase's iterations, and a replay of some. They only read it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.figures.breakdown import FEWEST_SAMPLES
from rankprof.analysis.figures.experts import IterationTrips, round_trips
from rankprof.analysis.figures.host_time import Hosts, HostTime, longer_at_shared_lines_ns
from rankprof.analysis.figures.reads import Reads, reads_by_rank
from rankprof.analysis.figures.totals import PhaseTotals
from rankprof.analysis.figures.weights import weights_of
from rankprof.analysis.findings.pauses import excess_ns, unmarked_collections_ns
from rankprof.analysis.findings.steal import stolen_ns
from rankprof.analysis.findings.stretches import Stretch, slower_stretch
from rankprof.analysis.mapping import Mapper
from rankprof.analysis.replay.sample import Sample, spread_out
from rankprof.analysis.replay.stages import declared_stages
from rankprof.analysis.replay.work import Work
from rankprof.analysis.report import FEWEST_ITERATIONS, Replay
from rankprof.analysis.runs.series import Series
from rankprof.schema import ALL_PARTS, CHECKPOINT, DATA, GC

# Past this, the replay lacks some of what the job did.
_MOST_REPLAY_ERROR = 0.15
_MOST_UNSAMPLED = 1.1  # the run's mean time over the sample's. Past this, the sample lacks the slow iterations
SHARED = 1.3  # a rank's loss counts as shared up to this multiple of its stage's median
_LEAST_HIDDEN = 0.05  # of an iteration
_LEAST_SHORTENED = 0.02  # of an iteration
_MOST_HOST_SHARE = 1.1  # of a predicted iteration
_ITERATIONS_FOR_EXPERTS, _DETAILS_FOR_EXPERTS = 16, 256


class Case:
    def __init__(
        self,
        everyone: Series,
        totals: dict[int, dict[str, PhaseTotals]],
        mapper: Mapper,
        fewest: int = FEWEST_ITERATIONS,
    ) -> None:
        self.everyone, self.totals, self._mapper = everyone, totals, mapper
        self.stolen_ns = stolen_ns(everyone)  # by iteration
        self.sample = sample = Sample(everyone, mapper, self.stolen_ns > 0)
        self.series = sample.series  # of the ranks that are replayed, which are all but in a very large job
        self.replay: Replay | None = None
        self.work: Work | None = None  # only if the replay can be trusted
        self._hidden_idle_ns: dict[int, float] = {}  # by rank
        if len(sample) >= fewest and sample.time_ns.any():
            measured_ns, replayed_ns = float(np.average(sample.time_ns, 0, sample.weights).max()), sample.play()
            self.replay = Replay(len(sample), measured_ns, replayed_ns, replayed_ns / measured_ns - 1)
            work = Work(sample, self.hosts.by_rank)
            self.work = work if abs(self.replay.error) <= _MOST_REPLAY_ERROR else None
            hidden_ns = np.average(work.hidden.in_all_ns, 0, sample.weights)
            self._hidden_idle_ns = dict(zip(self.series.ranks, hidden_ns.tolist()))

    def within(self, rows: slice | Array) -> Case:
        """Of some of its iterations, which are replayed however little detail they have."""
        series = self.everyone
        return Case(
            Series(series.run, series.phase, series.records, series.numbers[rows]), self.totals, self._mapper, 1
        )

    def outside(self, rows: slice | Array) -> Case:
        return self.within(np.delete(np.arange(len(self.everyone)), rows))

    @functools.cached_property
    def slower(self) -> tuple[Stretch, Case] | None:
        """A stretch in which the job was slower, and the case of its iterations."""
        stretch = slower_stretch(self.everyone.slowest_ns)
        return stretch and (stretch, self.within(stretch.rows))

    @property
    def measured_ns(self) -> float:
        assert self.replay is not None
        return self.replay.measured_ns

    def saved_ns(self, work_ns: Array) -> float:
        """By how much an iteration would be shorter, if a fix on the hosts gave the activities these lengths."""
        assert self.replay is not None
        return self.replay.replayed_ns - self.sample.play(work_ns)

    def slowdown(
        self,
        work_ns: Array | None = None,
        wire_ns: Array | None = None,
        cut_ns: Array | None = None,
        faster_hosts: Sequence[int] = (),
    ) -> float:
        """The iteration time, over what it would be with these lengths. Time that the replay lacks stays.

        `faster_hosts` are the positions of ranks whose hosts the fix speeds up, though they may be ahead.
        """
        assert self.replay is not None
        time_ns = max(self.replay.measured_ns, self.replay.replayed_ns)
        saved_ns = self.replay.replayed_ns - self.sample.play(work_ns, wire_ns, cut_ns)
        if saved_ns > 0 and len(faster_hosts) < len(self.series.ranks):
            saved_ns = min(saved_ns, max(0, time_ns - self._hosts_bound_ns(work_ns, wire_ns, cut_ns, faster_hosts)))
        return time_ns / max(time_ns - saved_ns, 1)

    def _hosts_bound_ns(
        self, work_ns: Array | None, wire_ns: Array | None, cut_ns: Array | None, faster_hosts: Sequence[int]
    ) -> float:
        """The least time that the hosts allow. A change that takes a rank's idle time away shortens its host's work."""
        sample, shortened_ns = self.sample, np.zeros(self.sample.time_ns.shape)
        if work_ns is not None:
            np.add.at(shortened_ns, (sample.iteration, sample.rank), sample.work_ns - work_ns)
        if cut_ns is not None:
            activities = sample.pieces().activity
            np.add.at(shortened_ns, (sample.iteration[activities], sample.rank[activities]), cut_ns)
        hosts = self.hosts.by_rank
        idle_ns = np.array([hosts[rank].idle_ns if rank in hosts else np.inf for rank in self.series.ranks])
        staying = (shortened_ns < _LEAST_SHORTENED * self.measured_ns) | (idle_ns < shortened_ns / 2)
        staying[:, list(faster_hosts)] = False
        bound_ns = sample.play(work_ns, wire_ns, cut_ns, staying) if sample.has_hosts_ahead else 0
        keep_pace = [hosts[rank] for rank in self.ranks_at(np.flatnonzero(staying.all(axis=0))) if rank in hosts]
        bound_ns = max([bound_ns, *(host.without_launches_ns for host in keep_pace)])
        if self.work is None:
            return bound_ns
        hosts_ns = np.average(self.work.hidden.host_ns, 0, sample.weights)
        return float(max(bound_ns, hosts_ns.max() if work_ns is None else hosts_ns.min()))

    def may_outrun_the_hosts(self, iteration_ns: float) -> bool:
        """Whether it is unknown if the hosts could keep up with iterations of that length.

        A host that waits for room in its launch queue seems to work. A stage's hosts run the same code, so the one
        that seems to work least is nearest to the truth.
        """
        least_ns: dict[int, float] = {}  # by stage
        for rank, host in self.hosts.by_rank.items():
            stage = self.stage_by_rank[rank]
            least_ns[stage] = min(least_ns.get(stage, np.inf), host.hidden_work_ns)
        return (
            max(least_ns.values(), default=0) > _MOST_HOST_SHARE * iteration_ns and not self.sample.knows_a_hosts_pace
        )

    @functools.cached_property
    def hosts(self) -> Hosts:
        return Hosts(self.everyone, self._last_ranks)

    @property
    def _last_ranks(self) -> list[int]:
        """In each stage, the one that waits least. Where the hosts set the pace, only its device idles."""
        order = np.argsort(-self.sample.waiting_ns.sum(axis=0), kind="stable").tolist() if len(self.sample) else []
        return self.ranks_at({self.sample.stages[position]: position for position in order}.values())

    @functools.cached_property
    def unmarked_collections_ns(self) -> Array:
        return unmarked_collections_ns(self.everyone)

    @functools.cached_property
    def is_a_spike(self) -> Array:
        return excess_ns(self.everyone.slowest_ns) > 0

    @property
    def sampled_hosts(self) -> dict[int, HostTime]:
        """By rank. It is empty if there are too few samples or iterations to blame anything."""
        return {**self.undisturbed_hosts, **self.hosts_ahead}

    @functools.cached_property
    def reads(self) -> dict[int, Reads]:
        return reads_by_rank(self.sampled_hosts)

    @functools.cached_property
    def hosts_ahead(self) -> dict[int, HostTime]:
        """By rank, those that lose time in waiting for a host that has no more to do, as if they lost it themselves."""
        hosts, stage_of, ahead = self.undisturbed_hosts, self.stage_by_rank, {}
        last = {stage_of[rank]: rank for rank in sorted(hosts, key=lambda rank: hosts[rank].idle_ns)}
        for rank, host in hosts.items():
            if (hidden_ns := self._hidden_idle_ns.get(rank, 0)) > _LEAST_HIDDEN * self.mean_ns:
                like = hosts[last[stage_of[rank]]]
                # A fix of the lines that both run also ends the waiting for the last host's longer stay there.
                longer_ns = longer_at_shared_lines_ns(like, host, SHARED)
                most_ns = like.idle_ns + self._hidden_idle_ns.get(last[stage_of[rank]], 0)
                lost_ns = host.idle_ns + hidden_ns
                lost_ns = max(lost_ns, min(lost_ns + longer_ns, most_ns))
                ahead[rank] = like.as_lost_by(host, lost_ns)
        return ahead

    @functools.cached_property
    def undisturbed_hosts(self) -> dict[int, HostTime]:
        """A host seems to stay at whatever line it is on while its cores are taken away, or while another thread
        collects garbage. So such iterations are left out.
        """
        series, hosts = self.everyone, self.hosts
        is_stalled = self.unmarked_collections_ns.any(axis=1) | (self.stolen_ns > 0)
        if is_stalled.any():
            hosts = Hosts(
                Series(series.run, series.phase, series.records, series.numbers[~is_stalled]), self._last_ranks
            )
        count = sum(each.count for each in hosts.by_rank.values())
        return (
            hosts.by_rank
            if hosts.is_complete and count >= FEWEST_SAMPLES and len(self.everyone) >= FEWEST_ITERATIONS
            else {}
        )

    @property
    def mean_ns(self) -> float:
        """The largest of the ranks' mean times."""
        return float(self.everyone.time_ns.mean(axis=0).max())

    @property
    def stretch_by_steal(self) -> float:
        """The run's time over what the hypervisor left of it. A fix saves its share of the stolen time too."""
        total_ns = float(self.everyone.slowest_ns.sum())
        return max(1, total_ns / max(total_ns - float(self.stolen_ns.sum()), 1))

    def slowdown_by(self, saved_ns: float) -> float:
        return self.mean_ns / max(self.mean_ns - saved_ns, 1)

    def scale_to_all(self, cause_ns: Array) -> float:
        """A delay's mean in all iterations over its mean in the replayed ones, or 1 if those lack it."""
        replayed_ns = np.average(cause_ns[self.sample.rows], 0, self.sample.weights)
        return float(cause_ns.mean() / replayed_ns) if replayed_ns > 0 else 1

    def saved_by_ns(self, slowdown: float) -> float:
        """In a replayed iteration."""
        return self.measured_ns * (1 - 1 / slowdown)

    @functools.cached_property
    def expert_trips(self) -> list[IterationTrips]:
        """For some iterations that have detail on every replayed rank. Without timed ones, those of warm-up."""
        series, records, phase = self.series, self.series.records, self.series.phase
        warm_up = set.intersection(*(set(record.detailed.get(phase, ())) for record in records))
        numbers = self.sample.numbers or sorted(warm_up)[-1:]
        if not any(round_trips(records[:: len(records) // 8 + 1], phase, number) for number in numbers[-1:]):
            return []
        count = min(_ITERATIONS_FOR_EXPERTS, max(FEWEST_ITERATIONS, _DETAILS_FOR_EXPERTS // len(records)))
        numbers, weights = spread_out(numbers, series.numbers, count), [1.0]
        if self.sample.numbers:  # a router's load changes as it learns, and most detail is early
            weights = weights_of(series.slowest_ns, series.numbers.searchsorted(numbers).tolist())
        return [
            IterationTrips(number, weight / sum(weights), round_trips(records, phase, number))
            for number, weight in zip(numbers, weights)
        ]

    @property
    def lacks_ends(self) -> bool:
        """Whether the recorded ranks communicate with one whose record is missing."""
        return any(each.with_missing for each in self.sample.transfers)

    def overall_slowdown(self) -> float | None:
        """With each kind of work at its mean, and each kind of transfer at its median. It takes every rank."""
        if self.work is None or not self.sample.has_all_ranks or self.lacks_ends:
            return None
        if self.mean_ns > _MOST_UNSAMPLED * self.measured_ns:
            return None
        alike: dict[Hashable, list[int]] = collections.defaultdict(list)
        for index, transfer in enumerate(self.sample.transfers):
            alike[transfer.kind].append(index)
        wire_ns = self.sample.wire_ns.copy()
        for indices in alike.values():
            wire_ns[indices] = np.median(wire_ns[indices])
        return self.slowdown(self.work.all_typical(), wire_ns)

    def more_waiting_ns(self, quick: slice | Array, slow: slice | Array) -> float:
        """How much longer even the rank that waits least waits in some iterations than in others. Zero if unknown."""
        rows, waiting_ns = np.arange(len(self.everyone)), self.sample.waiting_ns.min(axis=1, initial=np.inf)
        before_ns, after_ns = (waiting_ns[np.isin(self.sample.rows, rows[each])] for each in (quick, slow))
        return float(np.median(after_ns) - np.median(before_ns)) if len(before_ns) and len(after_ns) else 0

    @property
    def parts_without_waits(self) -> list[str]:
        """Their times in the summaries are a rank's own work."""
        if not len(self.sample):
            return [DATA, GC, CHECKPOINT]
        return [part for at, part in enumerate(ALL_PARTS) if not self.sample.waited_ns[:, :, at].any()]

    def stages_of(self, series: Series) -> Array:
        stages = dict(zip(self.series.ranks, self.sample.stages.tolist()))
        return np.array(declared_stages(series.records) or [stages.get(rank, 0) for rank in series.ranks])

    @functools.cached_property
    def stage_by_rank(self) -> dict[int, int]:
        return dict(zip(self.everyone.ranks, self.stages_of(self.everyone).tolist()))

    def ranks_at(self, positions: Iterable[int]) -> list[int]:
        return sorted(self.series.ranks[position] for position in positions)
