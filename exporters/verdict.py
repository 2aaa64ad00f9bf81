"""The sentence that a report leads with, and the notes that qualify it."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from rankprof.analysis.diagnosis import Diagnosis
from rankprof.analysis.findings.case import MOST_REPLAY_ERROR, Finding
from rankprof.analysis.findings.failure import Failure
from rankprof.analysis.timings import FEWEST_ITERATIONS
from rankprof.exporters.failure_text import failure_words
from rankprof.exporters.findings_text import Words, words
from rankprof.exporters.notes import HOW_TO_MARK, about_records, uneven_counts
from rankprof.exporters.wording import counted, listed, ranks
from rankprof.schema import FINISHED, GRAPH, STOPPED

_BLAME_WORK = ("slow_rank", "slow_stage", "uneven_work")


def words_of(finding: Finding, diagnosis: Diagnosis) -> Words:
    if isinstance(finding.evidence, Failure):
        return failure_words(finding.evidence, finding)
    said = words(finding.evidence, finding)
    if finding.kind in _BLAME_WORK and (hidden := _hidden_communication(diagnosis)):
        caveat = f"this may be waiting and not work, since communication hides inside {hidden}"
        return said._replace(problem=f"{said.problem}, though {caveat}")
    return said


def _hidden_communication(diagnosis: Diagnosis) -> str:
    names = [f"the kernels of {name}" for name in diagnosis.overview.fused_communication]
    parts = {} if diagnosis.case is None else diagnosis.case.series.mean_parts_ns
    return " and ".join(names + ["replayed graphs"] * (GRAPH in parts and bool((parts[GRAPH] > 0).any())))


def message(finding: Finding, said: Words) -> str:
    cost = "" if finding.slowdown is None else f", which makes iterations {finding.slowdown:.2f} times as long"
    return f"{said.problem[0].upper()}{said.problem[1:]}{cost}; try {said.advice}."


def verdict(diagnosis: Diagnosis) -> str:
    case, findings = diagnosis.case, diagnosis.findings
    failed = bool(findings) and isinstance(findings[0].evidence, Failure)
    lead = "The job was stopped from outside. " if diagnosis.run.status == STOPPED and not failed else ""
    if findings:
        return lead + message(findings[0], words_of(findings[0], diagnosis))
    if case is None:
        cause = f": {HOW_TO_MARK}" if diagnosis.run.status == FINISHED else ""
        return f"{lead}No iteration was recorded, so there is nothing to judge{cause}."
    if len(case.series) < FEWEST_ITERATIONS:
        return f"{lead}Too few iterations to tell: {len(case.series)} after warm-up, and it takes {FEWEST_ITERATIONS}."
    if case.work is None:
        have = counted(len(case.sample), "iteration")
        return f"{lead}Too few iterations to tell: all ranks have detail for {have}, and it takes {FEWEST_ITERATIONS}."
    return (
        f"{lead}Nothing is to blame: no rank, stage or link stands out over {counted(len(case.series), 'iteration')}."
    )


def report_notes(diagnosis: Diagnosis) -> Iterator[str]:
    run, case = diagnosis.run, diagnosis.case
    if case is not None and case.work is not None and abs(case.replay_error) > MOST_REPLAY_ERROR:
        yield (
            f"the replay is off by {case.replay_error:+.0%}, so no slowdown is given. Ranks may be waiting for work "
            "outside iterations, or for transfers that rankprof cannot see"
        )
    yield from about_records(run, exceptions=False)
    for series in diagnosis.phases:
        if note := uneven_counts(run, series.phase, series.counts):
            yield note
    spans = collections.defaultdict(list)
    for name, numbers in diagnosis.overview.partial_spans.items():
        spans[tuple(numbers)].append(name[:40])
    yield from (f"only on {ranks(numbers)}: span {listed(names)}" for numbers, names in spans.items())
    yield from (f"{each.phase}: {each.throughput.caveat}" for each in diagnosis.phases if each.throughput.caveat)
