"""A finding says what is wrong, what that costs and what to do, and its cost is the planted one."""

import re

import pytest
from outputs import printed
from synthetic import write_ddp

from rankprof.analysis.diagnosis import report_of
from rankprof.analysis.runs.folders import find_runs
from rankprof.analysis.wording import memory_sentences
from rankprof.schema import MemorySnapshot

_COST = re.compile(r"([\d.]+)% of the time: (?:on average, )?([\d.]+) ms of each ([\d.]+) ms iteration\.")


def findings_with(extra, iterations=22):
    (run,) = find_runs([write_ddp("runs", iterations=iterations, extra=extra, noise=0)]).runs
    return report_of(run).diagnosis.findings


def cost_of(finding):
    return tuple(map(float, _COST.search(finding.cost).groups()))


@pytest.mark.parametrize(
    ("extra", "iterations", "lead", "lost_ms", "whole_ms"),
    [
        (lambda rank, _: {"forward": 25 * (rank == 2)}, 22, "This costs", 25, 125),
        (lambda *_: {"data": 58}, 22, "This costs", 60, 158),
        (lambda _, number: {"gc": 500 * (number % 10 == 5)}, 42, "This costs", 50, 150),
        (lambda rank, number: {"forward": 60 * (rank == 1 and number >= 40)}, 62, "Since then", 60, 160),
        (lambda rank, number: {"forward": 60 * (rank == 1 and 20 <= number < 35)}, 62, "In those", 60, 160),
        (lambda _, number: {"backward": 80 * (number >= 32)}, 62, "So far", 40, 140),
    ],
    ids=["a slow rank", "data", "pauses", "from some point on", "for a while", "a drift"],
)
def test_a_finding_has_three_parts_and_the_planted_cost(extra, iterations, lead, lost_ms, whole_ms):
    (finding,) = findings_with(extra, iterations)
    assert finding.message == f"{finding.problem} {finding.cost} {finding.advice}"
    assert all(re.fullmatch(r"[A-Z0-9].*\.", each) for each in (finding.problem, finding.advice, *finding.evidence))
    assert finding.cost.startswith(lead)
    assert cost_of(finding) == pytest.approx((100 * lost_ms / whole_ms, lost_ms, whole_ms), abs=0.8)


def test_two_findings_that_explain_the_same_time_do_not_both_count_it():
    found = findings_with(lambda rank, _: {"data": 48 + 100 * (rank == 1)})
    assert [cost_of(each)[1:] for each in found] == [(100, 248), (50, 248)]
    assert ["other findings" in each.cost for each in found] == [False, True]


def test_no_cost_is_given_where_it_is_not_known():
    folder = write_ddp("runs", extra=lambda rank, _: {"forward": 50 * (rank == 2)})
    (folder / "rank-00000.jsonl").unlink()
    (finding,) = report_of(find_runs([folder]).runs[0]).diagnosis.findings
    assert finding.cost == "How much time this costs is not known."


def test_what_is_zero_is_left_out():
    blank = MemorySnapshot(*[None] * len(MemorySnapshot._fields))
    empty = blank._replace(parameter_bytes=0, gradient_bytes=1000, other_bytes=300 << 20)
    assert memory_sentences(empty) == []
    assert memory_sentences(empty._replace(parameter_bytes=2 << 20)) == [
        "It then held 2.0 MiB of parameters and 300.0 MiB of other memory."
    ]
    assert "Sharing all work" not in printed("report", write_ddp("runs"))
