"""What the findings about traces and about dumps have in common."""

from __future__ import annotations

from rankprof.analysis.report import Finding


def finding_of(kind: str, ranks: list[int], problem: str, cost: str, advice: str, evidence: list[str]) -> Finding:
    """`cost` is empty where it is not known."""
    message = " ".join(filter(None, (problem, cost, advice)))
    return Finding(kind, ranks, None, message, evidence, advice, {}, problem=problem, cost=cost)
