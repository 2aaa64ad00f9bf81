"""A link that takes longer than others of its kind to carry the same bytes."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array, lower_median
from rankprof.analysis.findings.candidate import LEAST_SLOWDOWN, TRANSFERS, Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.wording import (
    listed,
    speed_text,
    time_text,
)

Link = tuple[int, int]
_FEWEST_ALIGNED = 5  # iterations


class _Slow(NamedTuple):
    link: Link
    lost_ns: float
    size_bytes: int | None
    wire_ns: float
    others_ns: float


@dataclasses.dataclass(frozen=True)
class SlowLink(Candidate):
    worst: _Slow
    hosts: tuple[str, str]
    also: list[Link]  # links that are nearly as slow, and count in the slowdown
    host: str | None  # at one end of them all, if there are several

    kind, json_keys = "slow_link", ("host",)

    @property
    def explains(self) -> set[str]:
        return {TRANSFERS}

    def words(self) -> Words:
        own, others = (f"{time_text(ns)}{speed_text(self.worst.size_bytes, ns)}" for ns in self.worst[3:])
        evidence = [f"A transfer takes {own} on this link, against {others} on similar links."]
        if self.also:
            at = "" if self.host is None else f", all with an end on host {self.host}"
            links = listed([f"{first} to {second}" for first, second in self.also])
            evidence.append(f"These links are nearly as slow: {links}{at}.")
        first, second = self.hosts
        path = f"interconnect inside host {first}" if first == second else f"network from host {first} to host {second}"
        return Words(
            "The link from rank {} to rank {} is slow.".format(*self.ranks),
            evidence,
            f"Run a bandwidth test of the {path}.",
        )


def find(case: Case) -> Iterator[Candidate]:
    if case.work is None:
        return
    alike: dict[Hashable, dict[Link, list[int]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, transfer in enumerate(case.sample.transfers):
        if transfer.link is not None:
            alike[transfer.size_bytes, transfer.between_hosts][transfer.link].append(index)
    slow = sorted((each for links in alike.values() for each in _slow(case, links)), key=lambda each: -each.lost_ns)
    if not slow:
        return
    worst = slow[0]
    links = list(dict.fromkeys(each.link for each in slow if each.lost_ns >= worst.lost_ns / 2))
    # A batch ends as one, so what it carried the other way looks slow too.
    pairs = {frozenset(link) for link in links}
    wire_ns = case.sample.wire_ns.copy()
    for by_link in alike.values():
        own = [index for link, indices in by_link.items() if frozenset(link) in pairs for index in indices]
        others = [index for link, indices in by_link.items() if link not in links for index in indices]
        if own and others:
            usual_ns, slow_ns = np.median(wire_ns[others]), wire_ns[own].max()
            # Where the clocks were not well aligned, links further round the ring take on the slow one's time too.
            echoes = [index for index in others if (usual_ns + worst.wire_ns) / 2 < wire_ns[index] <= slow_ns]
            wire_ns[[*own, *echoes]] = np.minimum(wire_ns[[*own, *echoes]], usual_ns)
    if (slowdown := case.slowdown(wire_ns=wire_ns)) < LEAST_SLOWDOWN:
        return
    host_of = {record.rank: record.header.host for record in case.series.records}
    hosts = [(host_of[sender], host_of[receiver]) for sender, receiver in links]
    shared = set.intersection(*map(set, hosts)) if len(set(host_of.values())) > 1 and len(links) > 1 else set()
    also = [link for link in links[1:] if link[::-1] != worst.link]
    yield SlowLink(list(worst.link), slowdown, worst, hosts[0], also, shared.pop() if len(shared) == 1 else None)


def _slow(case: Case, links: dict[Link, list[int]]) -> Iterator[_Slow]:
    transfers = case.sample.transfers
    medians: Array = np.full((len(case.sample), len(links)), np.nan)
    for column, indices in zip(medians.T, links.values()):
        for iteration, own in itertools.groupby((transfers[index] for index in indices), lambda each: each.iteration):
            column[case.sample.numbers.index(iteration)] = statistics.median_low(each.wire_ns for each in own)
    typical_ns = lower_median(medians, axis=1)
    # Without aligned clocks a slow link makes its neighbours look slow too, so such iterations are a last resort.
    blurred = {
        transfers[index].iteration for indices in links.values() for index in indices if transfers[index].blurred
    }
    if len(case.sample) - len(blurred) >= _FEWEST_ALIGNED:
        medians[np.isin(case.sample.numbers, list(blurred))] = np.nan
    for column, (link, indices) in zip(medians.T, links.items()):
        known = ~np.isnan(column)
        if known.sum() < FEWEST_ITERATIONS or np.mean([transfers[index].seen for index in indices]) < 0.5:
            continue
        own_ns, others_ns = np.sort(column[known]), np.sort(typical_ns[known])
        # The wider the gap, the more iterations may be exceptions.
        tests = (len(own_ns) // 8, LEAST_SLOWDOWN if len(own_ns) >= _FEWEST_ALIGNED else 2), (len(own_ns) // 4, 2)
        if any(own_ns[spared] > ratio * others_ns[-1 - spared] for spared, ratio in tests):
            wire_ns, usual_ns = float(np.median(own_ns)), float(np.median(others_ns))
            lost_ns = sum(transfers[index].wire_ns - usual_ns for index in indices)
            yield _Slow(link, lost_ns, transfers[indices[0]].size_bytes, wire_ns, usual_ns)
