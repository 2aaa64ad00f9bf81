"""Findings in words: what is wrong and where, the evidence, and one thing to try."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from rankprof.analysis.findings.case import Finding
from rankprof.analysis.findings.data_loading import DataLoading
from rankprof.analysis.findings.exposed_communication import ExposedCommunication
from rankprof.analysis.findings.memory import MemoryGrowth, MemoryImbalance
from rankprof.analysis.findings.ring_imbalance import RingImbalance
from rankprof.analysis.findings.slow_link import SlowLink
from rankprof.analysis.findings.slow_rank import SlowRank
from rankprof.analysis.findings.slow_stage import SlowStage
from rankprof.analysis.findings.spike import Spike
from rankprof.analysis.findings.uneven_work import UnevenWork
from rankprof.exporters.memory_text import contents, place, size_text
from rankprof.exporters.wording import counted, listed, numbered, ranks, time_text
from rankprof.schema import CHECKPOINT, DATA, GC, OTHER, Health

_PART_NAMES = {
    OTHER: "code outside the model",
    DATA: "data loading",
    GC: "garbage collection",
    CHECKPOINT: "checkpoint saving",
}
_MORE_WORKERS = "more DataLoader workers (num_workers, prefetch_factor), or keep the data on a local disk"
_BALANCE = "packing or bucketing sequences, so that each rank's sum of squared lengths is much the same"


class Words(NamedTuple):
    problem: str
    evidence: list[str]
    advice: str  # it follows "try"


def part_name(part: str) -> str:
    return _PART_NAMES.get(part, part)


def subject(numbers: list[int], host: str | None, singular: str, plural: str) -> str:
    if host is not None:
        return f"host {host} ({ranks(numbers)}) {singular}"
    return f"{ranks(numbers)} {singular if len(numbers) == 1 else plural}"


@functools.singledispatch
def words(evidence: object, finding: Finding) -> Words:
    raise NotImplementedError(type(evidence))


def _health(own: Health | None, peer: Health | None) -> Iterator[str]:
    if own is None:
        return

    def readings(**forms: str) -> list[str]:
        pairs = ((form, getattr(own, name), getattr(peer, name, None)) for name, form in forms.items())
        return [
            form.format(value) + ("" if theirs is None else f" ({theirs:.0f})")
            for form, value, theirs in pairs
            if value is not None
        ]

    if device := readings(clock_mhz="{:.0f} MHz", temperature_c="{:.0f} C", power_w="{:.0f} W"):
        throttled = f"; throttled by {' and '.join(own.throttled_by)}" if own.throttled_by else ""
        yield f"its device (and a peer's): {', '.join(device)}{throttled}"
    if host := readings(host_cpu_percent="CPU {:.0f}%", host_memory_percent="memory {:.0f}%"):
        yield f"its host's load (and a peer's): {', '.join(host)}"


@words.register
def _slow_rank(evidence: SlowRank, finding: Finding) -> Words:
    when = "" if evidence.iterations is None else " in iterations {} to {}".format(*evidence.iterations)
    peers = "its peers" if evidence.stage is None else f"its peers in stage {evidence.stage}"
    times = f"{time_text(evidence.work_ns)} against {time_text(evidence.peers_ns)}"
    lines = [f"rank {evidence.worst} works {time_text(evidence.excess_ns)} longer than {peers} in each iteration"]
    if evidence.waiting_ns is not None and evidence.peers_waiting_ns is not None:
        lines[0] += f"; it waits {time_text(evidence.waiting_ns)}, and they {time_text(evidence.peers_waiting_ns)}"
    if evidence.inside is not None:
        lines.append(f"most of that is in {evidence.inside}")
    if evidence.tokens is not None and evidence.peers_tokens is not None:
        lines.append(f"it has {evidence.tokens:,.0f} tokens in an iteration, and they {evidence.peers_tokens:,.0f}")
    lines += _health(evidence.health, evidence.peer_health)
    if evidence.next_in_line:
        lines.append(f"next in line: {ranks(evidence.next_in_line)}")
    who = functools.partial(subject, finding.ranks, evidence.host)
    if finding.kind == "data_loading":
        advice = f"checking the storage and the data shard of rank {evidence.worst}, then {_MORE_WORKERS}"
        return Words(f"{who('is', 'are')} slow in data loading{when} ({times})", lines, advice)
    if finding.kind == "uneven_work":
        return Words(
            f"{who('is', 'are')} given more tokens than the rest{when} ({evidence.part}: {times})", lines, _BALANCE
        )
    held = (
        ""
        if evidence.held_up_by is None
        else f", held up by {'its' if len(finding.ranks) == 1 else 'the'} {evidence.held_up_by}"
    )
    advice = {
        "host": "looking for other load, CPU limits or extra Python work on its host (py-spy shows the last)",
        "device": "checking its device's clocks, temperature and errors, and moving the job off it",
        None: "checking its machine for other load or throttling, and for work that only it does",
    }[evidence.held_up_by]
    if evidence.held_up_by == "device" and evidence.health is not None and evidence.health.throttled_by:
        advice = f"checking its device's cooling and power, as it is throttled by {evidence.health.throttled_by[0]}"
    return Words(f"{who('is', 'are')} slow in {part_name(evidence.part)}{when} ({times}){held}", lines, advice)


@words.register
def _slow_stage(evidence: SlowStage, finding: Finding) -> Words:
    times = f"{time_text(evidence.work_ns)} against {time_text(evidence.others_ns)}"
    lines = [f"with the same work shared evenly, the job would be {evidence.slowdown_if_shared:.2f} times as fast"]
    if evidence.also:
        lines.append(f"nearly as heavy: {numbered('stage', evidence.also)}")
    if len(finding.ranks) == 1:
        lines.append("the stage has one rank, so a slow device would look the same")
    problem = f"pipeline stage {evidence.stage} ({ranks(finding.ranks)}) has more work than the others ({times})"
    return Words(problem, lines, f"moving layers out of stage {evidence.stage}")


@words.register
def _uneven_work(evidence: UnevenWork, finding: Finding) -> Words:
    sign = (
        "work follows the token counts"
        if evidence.follows == "tokens"
        else "forward and backward rise and fall together, as they do with sequence length"
    )
    lines = [
        f"{sign} (correlation {evidence.correlation:.2f})",
        f"the busiest rank works {time_text(evidence.busiest_ns)}, and the mean is {time_text(evidence.mean_ns)}",
    ]
    return Words("batches differ in their work, so a different rank is late each time", lines, _BALANCE)


def _speed(size_bytes: int | None, wire_ns: float) -> str:
    return f" ({size_bytes / wire_ns:.3g} GB/s)" if size_bytes and wire_ns else ""


@words.register
def _slow_link(evidence: SlowLink, finding: Finding) -> Words:
    sender, receiver = finding.ranks
    own, others = (f"{time_text(ns)}{_speed(evidence.size_bytes, ns)}" for ns in (evidence.wire_ns, evidence.others_ns))
    lines = [f"a transfer is on the wire for {own}, against {others} on like links"]
    if evidence.also:
        at = "" if evidence.host is None else f", all with an end on host {evidence.host}"
        lines.append(f"nearly as slow: {listed([f'{first} to {second}' for first, second in evidence.also])}{at}")
    first, second = evidence.hosts
    path = (
        f"the interconnect inside host {first}"
        if first == second
        else f"the network from host {first} to host {second}"
    )
    return Words(f"the link from rank {sender} to rank {receiver} is slow", lines, f"a bandwidth test of {path}")


@words.register
def _ring_imbalance(evidence: RingImbalance, finding: Finding) -> Words:
    lines = [
        f"in the ring, rank {evidence.heaviest} computes for {time_text(evidence.heaviest_ns)} in an iteration, "
        f"and rank {evidence.lightest} for {time_text(evidence.lightest_ns)}"
    ]
    if evidence.idle_steps:
        lines.append(f"rank {evidence.lightest} is idle in {evidence.idle_steps:.0f} of {evidence.steps:.0f} steps")
    return Words(
        "the causal ring is unbalanced, so its early ranks idle", lines, "a zigzag or striped split of the sequence"
    )


@words.register
def _exposed(evidence: ExposedCommunication, finding: Finding) -> Words:
    name = "ring transfer" if evidence.in_ring else evidence.operation
    size = "" if evidence.size_bytes is None else f" of {size_text(evidence.size_bytes)}"
    speed = _speed(evidence.size_bytes, evidence.wire_ns)
    where = " between hosts" if evidence.between_hosts else ""
    lines = [f"most is {name}{size}{where}, at {time_text(evidence.wire_ns)} each{speed}"]
    advice = (
        "fewer ranks in the ring, so that each step computes for longer than it sends"
        if evidence.in_ring
        else "overlapping it with computation, or more work in an iteration for the same traffic"
    )
    return Words(f"{time_text(evidence.exposed_ns)} of communication in each iteration is not hidden", lines, advice)


@words.register
def _data_loading(evidence: DataLoading, finding: Finding) -> Words:
    lines = [f"an iteration of {time_text(evidence.iteration_ns)} waits {time_text(evidence.data_ns)} for its batch"]
    return Words("the job waits for its data loading", lines, _MORE_WORKERS)


@words.register
def _spike(evidence: Spike, finding: Finding) -> Words:
    often = f"{evidence.iterations} of {counted(evidence.of_iterations, 'iteration')}"
    cause = "" if evidence.cause is None else f" in {part_name(evidence.cause)}"
    who = f" on {ranks(finding.ranks)}" if finding.ranks else ""
    lines = [f"the longest was in iteration {evidence.worst_iteration}"]
    if evidence.period is not None and evidence.period > 1:
        lines[0] += f"; they come every {evidence.period} iterations"
    if evidence.ranks_paused > 1:
        lines.append(f"{evidence.ranks_paused} ranks have paused, so no single one is to blame")
    advice = {
        GC: "gc.freeze() and gc.disable() after set-up, and gc.collect() on all ranks at once now and then",
        CHECKPOINT: "saving asynchronously, or less often",
        DATA: f"persistent_workers=True, and {_MORE_WORKERS}",
    }.get(
        evidence.cause or "",
        f"finding what else runs in iteration {evidence.worst_iteration}: logging, a recompile, another job",
    )
    return Words(f"{often} paused for about {time_text(evidence.pause_ns)}{cause}{who}", lines, advice)


@words.register
def _growth(evidence: MemoryGrowth, finding: Finding) -> Words:
    lines = [f"rank {evidence.worst} holds {size_text(evidence.allocated_bytes)} between iterations"]
    if evidence.iterations_left is not None:
        lines[0] += f", and its device would be full in {evidence.iterations_left:,} more"
    problem = f"memory on {ranks(finding.ranks)} grows by {size_text(evidence.growth_bytes)} in each iteration"
    return Words(
        problem,
        lines,
        "looking for tensors that are kept across iterations, such as a loss without .item() or .detach()",
    )


@words.register
def _imbalance(evidence: MemoryImbalance, finding: Finding) -> Words:
    sizes = f"{size_text(evidence.peak_bytes)} against {size_text(evidence.peers_bytes)}"
    lines = (
        []
        if evidence.peak is None
        else [f"rank {evidence.worst}'s peak came {place(evidence.peak)}: {contents(evidence.peak)}"]
    )
    problem = f"{subject(finding.ranks, None, 'needs', 'need')} more memory than like ranks ({sizes})"
    return Words(problem, lines, f"sharding what only rank {evidence.worst} holds, or evening out its batches")
