"""`rankprof report --json`. `docs/report.md` gives its keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from rankprof.analysis.diagnosis import Diagnosis
from rankprof.analysis.findings.case import Finding
from rankprof.analysis.series import Series
from rankprof.exporters.verdict import message, report_notes, verdict, words_of

VERSION = 1


def _ms(ns: float | None) -> float | None:
    return None if ns is None else round(float(ns) / 1e6, 4)


def _ratio(value: float | None) -> float | None:
    return None if value is None else round(float(value), 4)


def report_object(diagnosis: Diagnosis) -> dict[str, Any]:
    run, replay = diagnosis.run, diagnosis.replay
    return {
        "version": VERSION,
        "run_id": run.id,
        "status": run.status,
        "world_size": run.world_size,
        "config": run.config,
        "verdict": verdict(diagnosis),
        "slowdown": _ratio(diagnosis.slowdown),
        "findings": [_finding(finding, diagnosis) for finding in diagnosis.findings],
        "phases": {series.phase: _phase(series) for series in diagnosis.phases},
        "replay": None
        if replay is None
        else {
            "iterations": replay.iterations,
            "measured_ms": _ms(replay.measured_ns),
            "replayed_ms": _ms(replay.replayed_ns),
        },
        "peak_bytes": {str(record.rank): record.peak_bytes for record in run.records},
        "ring_steps": [
            {
                "direction": each.direction,
                "step": each.step,
                **{f"{field[:-3]}_ms": _ms(ns) for field, ns in each.times._asdict().items()},
            }
            for each in diagnosis.overview.ring_steps
        ],
        "missing_ranks": run.missing_ranks,
        "notes": list(report_notes(diagnosis)),
    }


def _finding(finding: Finding, diagnosis: Diagnosis) -> dict[str, Any]:
    said, evidence = words_of(finding, diagnosis), finding.evidence
    place = getattr(evidence, "place", None)
    extras = {
        **{key: getattr(evidence, key, None) for key in ("stage", "part", "host", "held_up_by", "cause", "stack")},
        **({} if place is None else {"iteration": place.iteration, "part": place.part, "spans": place.spans}),
    }
    if hasattr(evidence, "waiters"):
        extras["waiting_ranks"] = sorted(rank for each in evidence.waiters for rank in each.ranks if finding.ranks)
    return {
        "kind": finding.kind,
        "ranks": finding.ranks,
        "message": message(finding, said),
        "slowdown": _ratio(finding.slowdown),
        "evidence": said.evidence,
        "advice": said.advice,
        **{key: value for key, value in extras.items() if value is not None},
    }


def _phase(series: Series) -> dict[str, Any]:
    unheard = series.run.unheard_in(series.phase)  # one of them may be the slowest
    return {
        "iterations": len(series),
        "iteration_ms": {name: None if unheard else _ms(ns) for name, ns in series.spread_ns.items()},
        "parts_ms": {part: _ms(float(np.nanmean(ns))) for part, ns in series.mean_parts_ns.items()},
        "tokens_per_s": series.throughput.tokens_per_s,
        "flops_per_s": series.throughput.flops_per_s,
    }
