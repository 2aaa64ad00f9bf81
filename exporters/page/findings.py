"""The verdict at the top of a page, and each finding with the chart that shows it."""

from __future__ import annotations

from typing import Callable, Optional

from rankprof.analysis.report import Diagnosis, Finding, Report, TraceReport
from rankprof.analysis.wording import counted
from rankprof.exporters.page import memory_figures as memory
from rankprof.exporters.page import rank_figures as ranks
from rankprof.exporters.page import time_figures as time
from rankprof.exporters.page.elements import Card, Figure, Page, RankGrid, first_sentence
from rankprof.schema import DATA, GENERATION, READ

_Chart = Callable[[Report, Finding], Optional[Figure]]
_GRID_COLOURS = {"to blame": "red", "waiting for it": "hatched", "no record": "empty"}


def rank_grid(report: Report | TraceReport, finding: Finding) -> Figure | None:
    if not report.world_size:
        return None
    labels = dict.fromkeys(range(report.world_size), "other ranks" if finding.ranks else "no rank is named")
    labels.update(dict.fromkeys(finding.details.get("waiting_ranks", ()), "waiting for it"))
    labels.update(dict.fromkeys(report.missing_ranks, "no record"))
    labels.update(dict.fromkeys(finding.ranks, "to blame"))
    legend = {label: _GRID_COLOURS.get(label, "grey") for label in sorted(set(labels.values()))}
    return Figure("The job's ranks", "Each square is one rank.", [RankGrid(labels, legend)])


def _slow_rank(report: Report, finding: Finding) -> Figure | None:
    """A mean would hide a rank that is slow for only a part of the run, and a load that moves from rank to rank."""
    is_steady = finding.ranks and "iteration" not in finding.details
    return ranks.work(report, finding.ranks) if is_steady else ranks.heat_map(report)


def _over_time(report: Report, finding: Finding) -> Figure | None:
    details = finding.details
    return time.iterations(report, details.get("part") or details.get("cause"), details.get("iteration"))


def _data_loading(report: Report, finding: Finding) -> Figure | None:
    return ranks.work(report, finding.ranks) if finding.ranks else time.iterations(report, DATA)


def _memory_growth(report: Report, finding: Finding) -> Figure | None:
    on_host = memory.on_host(report, finding.ranks) if finding.details.get("cause") == "host_memory" else None
    return on_host or memory.over_time(report)


def _failure(report: Report, finding: Finding) -> Figure | None:
    on_host = memory.on_host(report, finding.ranks) if finding.details.get("cause") == "host_memory" else None
    if on_host is not None or (grid := rank_grid(report, finding)) is None:
        return on_host
    return grid._replace(bodies=[*grid.bodies, ranks.states(report, finding.ranks)])


def _held(report: Report, finding: Finding) -> Figure | None:
    return memory.held(report, finding.ranks)


def _account(report: Report, _: Finding) -> Figure | None:
    return time.account(report)


def _stages(report: Report, finding: Finding) -> Figure | None:
    return ranks.stages(report, finding.details.get("stage"))


# The title and the chart of each kind of finding.
KINDS: dict[str, tuple[str, _Chart]] = {
    "slow_rank": ("A slow rank", _slow_rank),
    "uneven_work": ("Uneven work", _slow_rank),
    "uneven_generation": ("Uneven generation", lambda report, _: ranks.heat_map(report, GENERATION)),
    "slow_link": ("A slow link", lambda report, finding: ranks.links(report, finding.ranks)),
    "slow_stage": ("A slow pipeline stage", _stages),
    "pipeline_bubble": ("A large pipeline bubble", _stages),
    "ring_imbalance": ("An unbalanced ring", lambda report, _: ranks.ring_map(report, 0, "compute")),
    "expert_imbalance": (
        "Unbalanced experts",
        lambda report, finding: ranks.experts(report, finding.details.get("layer"), finding.ranks),
    ),
    "data_loading": ("Slow data loading", _data_loading),
    "exposed_communication": ("Communication that is not hidden", _account),
    "extra_communication": ("Needless communication", _account),
    "host_bound": ("The host holds up the job", lambda report, finding: time.flame(report, finding.location)),
    "device_sync": ("Reads from the device", lambda report, _: time.idle_causes(report, READ)),
    "debug_mode": ("Debugging left on", _account),
    "recompilation": ("Recompilation", _over_time),
    "spike": ("Pauses", _over_time),
    "drift": ("The job slows down", _over_time),
    "allocator_retries": ("Allocator retries", _held),
    "memory_growth": ("Growing memory", _memory_growth),
    "memory_imbalance": ("Uneven memory", lambda report, finding: memory.peaks(report, finding.ranks)),
    "stray_memory": ("Memory on another rank's device", _held),
    "out_of_memory": ("Out of memory", _held),
    "hang": ("A hang", _failure),
    "crash": ("A crash", _failure),
    "collective_mismatch": ("Mismatched collectives", _failure),
}


def chart_of(report: Report, finding: Finding) -> Figure | None:
    """If the run lacks what the usual chart needs, a more general one stands in."""
    own = KINDS[finding.kind][1](report, finding) if finding.kind in KINDS else None
    return own or time.account(report) or time.iterations(report) or rank_grid(report, finding)


def with_verdict(title: str, about: str, diagnosis: Diagnosis, chart: Callable[[Finding], Figure | None]) -> Page:
    """The verdict has the first finding's problem and cost, and leaves the advice to its card."""
    verdict, cards = diagnosis.verdict, list[Card]()
    for finding in diagnosis.findings:
        lines = [line for line in (finding.problem, finding.cost) if line]
        if not cards and finding.message in verdict:
            verdict, lines = verdict.replace(finding.message, " ".join(lines)), lines[:1]
        name = KINDS[finding.kind][0] if finding.kind in KINDS else finding.kind.replace("_", " ").capitalize()
        cards.append(Card(name, lines, finding.evidence, finding.advice, chart(finding)))
    tone, badge = ("good", "No findings") if diagnosis.is_healthy else ("plain", "Verdict")
    if cards:
        tone, badge = "bad", counted(len(cards), "finding")
    return Page(title, about, tone, badge, *first_sentence(verdict), cards=cards)
