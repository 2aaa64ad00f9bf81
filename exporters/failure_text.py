"""Post-mortems in words."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.findings.case import Finding
from rankprof.analysis.findings.failure import Failure, Place, Waiters
from rankprof.analysis.rank_status import TERMINATED, VANISHED
from rankprof.exporters.findings_text import Words, part_name, subject
from rankprof.exporters.memory_text import contents, size_text
from rankprof.exporters.wording import ranks, time_text
from rankprof.schema import FINISHED, OTHER, OUT_OF_MEMORY

_MOST_FRAMES = 8
_MOST_WAITERS = 3
_MOST_ERROR_CHARACTERS = 200
_SAME_COUNT = "giving every rank the same number of batches"


def failure_words(evidence: Failure, finding: Finding) -> Words:
    where = _where(evidence.place)
    problem, advice = (_hang if finding.kind == "hang" else _crash)(evidence, finding, where)
    return Words(problem, list(_lines(evidence, finding)), advice)


def _where(place: Place | None) -> str:
    if place is None:
        return " before its first iteration ended"
    iteration = f"{place.phase} iteration {place.iteration}"
    inside = [] if place.part in (None, OTHER) else [part_name(str(place.part))]
    inside += [" > ".join(name[:40] for name in place.spans[-3:])] if place.spans else []
    within = f" ({', '.join(inside)})" if inside else ""
    if not place.exact:
        return f", in {iteration}{within} or just after"
    return f" {'after' if place.part is None else 'in'} {iteration}{within}"


def _hang(evidence: Failure, finding: Finding, where: str) -> tuple[str, str]:
    hung = (
        "the job hung"
        if evidence.stalled_ns is None
        else f"the job has made no progress for {time_text(evidence.stalled_ns)}"
    )
    if not finding.ranks and evidence.unheard:
        return f"{hung}{where}, and there is no record of {ranks(evidence.unheard)}", "the logs of those ranks"
    if not finding.ranks:
        fault = "the fault is in a device, the network or code that all run"
        return (
            f"{hung}{where}; no rank is behind, so {fault}",
            "the stack below, then the hosts' kernel logs and NCCL_DEBUG=INFO",
        )
    if evidence.how == FINISHED:
        return f"{hung}: {subject(finding.ranks, evidence.host, 'has', 'have')} left{where}", _SAME_COUNT
    if evidence.how == "silent":
        problem = f"{hung}: {subject(finding.ranks, evidence.host, 'has', 'have')} fallen silent{where}"
        return (
            problem,
            f"checking whether rank {evidence.first}'s process is stopped, or in a call that holds Python's lock",
        )
    problem = f"{hung}: {subject(finding.ranks, evidence.host, 'is', 'are')} stuck{where}"
    return problem, f"looking at {evidence.stack[-1] if evidence.stack else f'rank {evidence.first} with py-spy'}"


def _crash(evidence: Failure, finding: Finding, where: str) -> tuple[str, str]:
    error = "" if evidence.error is None else f": {evidence.error.strip().splitlines()[0][:_MOST_ERROR_CHARACTERS]}"
    killer = "the host's kernel log (dmesg) for its out-of-memory killer or a fault, and the scheduler's log"
    if not finding.ranks and evidence.how == VANISHED:
        return f"all ranks ended without a word{where}", killer
    if not finding.ranks:
        unheard = f"; there is no record of {ranks(evidence.unheard)}" if evidence.unheard else ""
        return f"communication failed{where}{error}{unheard}", "NCCL_DEBUG=INFO, and a test of the network"
    who = subject(finding.ranks, evidence.host, "", "").rstrip()
    if evidence.how == OUT_OF_MEMORY:
        request = None if evidence.memory is None else evidence.memory.request_bytes
        asked = "" if request is None else f", asking for {size_text(request)}"
        return f"{who} ran out of memory{where}{asked}", _for_memory(evidence)
    if evidence.how == FINISHED:
        return f"{who} left{where}, while others went on", _SAME_COUNT
    if evidence.how == TERMINATED:
        return f"{who} got SIGTERM before any other{where}", "the scheduler's log, for who sent it"
    if evidence.how == VANISHED:
        return f"{who} died without a word, as on SIGKILL{where}", killer
    return f"{who} crashed{where}{error}", f"looking at {evidence.stack[-1] if evidence.stack else 'its log'}"


def _for_memory(evidence: Failure) -> str:
    picture = evidence.memory
    if picture is not None and picture.allocated_bytes is not None and picture.reserved_bytes is not None:
        if picture.reserved_bytes - picture.allocated_bytes > (picture.request_bytes or picture.reserved_bytes):
            return "expandable_segments:True in the allocator's settings, as the cache has room but in pieces"
        if (picture.device_used_bytes or 0) > 2 * picture.reserved_bytes + (1 << 30):
            return "finding the other process or library that holds most of the device"
        if (picture.optimizer_bytes or 0) + (picture.parameter_bytes or 0) > picture.allocated_bytes / 2:
            return "sharding the parameters and the optimizer's state"
    return "a smaller microbatch, or recomputation"


def _waiting(waiters: Waiters, finding: Finding) -> str:
    operation = "" if waiters.operation is None else f" in {waiters.operation}"
    if waiters.sequence is not None:
        operation += f" (number {waiters.sequence} in group {waiters.group})"
    return f"{ranks(waiters.ranks)} {'waited' if finding.ranks else 'stopped'}{operation}"


def _lines(evidence: Failure, finding: Finding) -> Iterator[str]:
    yield from (_waiting(each, finding) for each in evidence.waiters[:_MOST_WAITERS])
    if rest := [rank for each in evidence.waiters[_MOST_WAITERS:] for rank in each.ranks]:
        yield f"{ranks(rest)} waited in other operations"
    if evidence.last_collective is not None and all(each.sequence is None for each in evidence.waiters):
        yield f"the last collective that rank {evidence.first} was seen to issue is {evidence.last_collective}"
    if evidence.memory is not None:
        yield f"its memory held {contents(evidence.memory)}"
    if evidence.threshold_ns is not None:
        yield f"for this job, a hang is {time_text(evidence.threshold_ns)} without an iteration or a new operation"
    if evidence.stack:
        yield f"rank {evidence.first}'s stack, innermost last:"
        frames = [frame.rpartition("-packages/")[2] for frame in evidence.stack]
        frames = [frame for frame in frames[:-1] if not frame.endswith("_call_impl")] + frames[-1:]
        yield from (f"  {frame[-110:]}" for frame in frames[-_MOST_FRAMES:])
