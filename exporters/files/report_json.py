"""The commands' `--json`. `json_types` describes the keys of each."""

from __future__ import annotations

from typing import cast, overload

from rankprof.analysis.comparing.changes import Change
from rankprof.analysis.comparing.comparison import Comparison, Verdict
from rankprof.analysis.kernel_report import KernelComparison
from rankprof.analysis.report import (
    Account,
    Attempt,
    Breakdown,
    Finding,
    Goodput,
    OtherWork,
    Phase,
    Report,
    RingStep,
    Role,
    RunEntry,
    TraceReport,
)
from rankprof.exporters.files.kernels_json import kernel_comparison, kernel_keys
from rankprof.exporters.json_types import common, findings, jobs
from rankprof.exporters.json_types import comparison as comparison_keys
from rankprof.exporters.json_types import report as keys
from rankprof.schema import Frame

VERSION = 1


@overload
def _rounded(value: float, scale: float = 1) -> float: ...
@overload
def _rounded(value: None, scale: float = 1) -> None: ...
def _rounded(value: float | None, scale: float = 1) -> float | None:
    return None if value is None else round(float(value) / scale, 4)


@overload
def _ms(ns: float) -> float: ...
@overload
def _ms(ns: None) -> None: ...
def _ms(ns: float | None) -> float | None:
    return _rounded(ns, 1e6)


def report_object(report: Report) -> keys.RunReport:
    assert report.diagnosis is not None
    diagnosis, replay = report.diagnosis, report.diagnosis.replay
    return {
        "version": VERSION,
        "run_id": report.id,
        "status": report.status,
        "world_size": report.world_size,
        "config": report.config,
        "verdict": diagnosis.verdict,
        "slowdown": _rounded(diagnosis.slowdown),
        "findings": list(map(_finding, diagnosis.findings)),
        "phases": {phase.name: _phase(phase) for phase in report.phases},
        "replay": replay and {"iterations": replay[0], "measured_ms": _ms(replay[1]), "replayed_ms": _ms(replay[2])},
        "peak_bytes": {str(rank): each.peak_bytes for rank, each in report.ranks.items()},
        "peak_bytes_by_device": {
            str(rank): each.device_peaks for rank, each in report.ranks.items() if each.device_peaks
        },
        "experts": [
            {"layer": layer.name, "sent": _by_rank(layer.sent), "received": _by_rank(layer.received)}
            for layer in report.experts
        ],
        "ring_steps": [_ring_step(step) for ring in report.rings[:1] for step in ring.steps],
        **_wall(report.wall_ns),
        "earlier_attempts": [{"run_id": name, "status": status} for name, status in report.earlier_attempts],
        "roles": list(map(_role, report.roles)),
        "bounding_role": next((each.name for each in report.roles if each.bounds_the_job), None),
        **kernel_keys(report.kernels),
        "missing_ranks": report.missing_ranks,
        "notes": report.notes,
    }


def trace_report_object(report: TraceReport) -> keys.TraceReport:
    return {
        "version": VERSION,
        "world_size": report.world_size,
        "config": report.config,
        "verdict": report.diagnosis.verdict,
        "findings": list(map(_finding, report.diagnosis.findings)),
        **kernel_keys(report.kernels),
        "missing_ranks": report.missing_ranks,
        "notes": report.notes,
    }


def _wall(times_ns: dict[str, float] | None) -> common.WallTime:
    if not times_ns or not (total_ns := sum(times_ns.values())):
        return {"wall_s": None, "shares": None}
    shares = {name: ns / total_ns for name, ns in times_ns.items()}
    return {"wall_s": _rounded(total_ns, 1e9), "shares": cast(common.Shares, shares)}


def _role(role: Role) -> keys.Role:
    return {
        "role": role.name,
        "processes": role.processes,
        "run_ids": role.run_ids,
        "status": role.status,
        "busy": _rounded(role.busy_share),
        "idle": None if role.busy_share is None else _rounded(1 - role.busy_share),
    }


def goodput_object(goodput: Goodput) -> jobs.Goodput:
    advice = goodput.advice
    return {
        "version": VERSION,
        "attempts": list(map(_attempt, goodput.attempts)),
        **_wall(goodput.times_ns),
        "is_upper_bound": goodput.is_upper_bound,
        "recurring_hosts": goodput.recurring_hosts,
        "checkpoint_s": _rounded(advice and advice.cost_ns, 1e9),
        "checkpoint_interval_s": _rounded(advice and advice.interval_ns, 1e9),
        "best_checkpoint_interval_s": _rounded(advice and advice.best_interval_ns, 1e9),
        "notes": goodput.notes,
    }


def _attempt(attempt: Attempt) -> jobs.Attempt:
    return {
        "run_id": attempt.run_id,
        "status": attempt.status,
        "iterations": attempt.iterations,
        "ended_by": attempt.ended_by,
        "hosts": attempt.hosts,
        "start_s": _rounded(attempt.start_ns, 1e9),
        **_wall(attempt.times_ns),
    }


def list_object(entries: list[RunEntry]) -> jobs.RunList:
    return {"version": VERSION, "runs": list(map(_listed, entries))}


def _listed(entry: RunEntry) -> jobs.ListedRun:
    return {
        "run_id": entry.run_id,
        "status": entry.status,
        "world_size": entry.world_size,
        "config": entry.config,
        "script": entry.script,
        "role": entry.role,
        "phase": entry.phase,
        "iterations": entry.iterations,
        "start_s": _rounded(entry.start_ns, 1e9),
        "wall_s": _rounded(entry.wall_ns, 1e9),
    }


def _location(frame: Frame) -> common.Location:
    return {"file": frame.file, "line": frame.line, "function": frame.function}


def _finding(finding: Finding) -> findings.Finding:
    location: findings.FindingDetails = {} if finding.location is None else {"location": _location(finding.location)}
    return {
        "kind": finding.kind,
        "ranks": finding.ranks,
        "message": finding.message,
        "problem": finding.problem,
        "cost": finding.cost,
        "slowdown": _rounded(finding.slowdown),
        "evidence": finding.evidence,
        "advice": finding.advice,
        **location,
        **cast(findings.FindingDetails, finding.details),
    }


def _by_rank(values: dict[int, float]) -> dict[str, float]:
    return {str(rank): _rounded(value) for rank, value in sorted(values.items())}


def _account(account: Account) -> keys.Account:
    return {"computing": _ms(account.computing_ns), "waiting": _ms(account.waiting_ns), "idle": _ms(account.idle_ns)}


def _breakdown(breakdown: Breakdown | None) -> keys.Breakdown:
    if breakdown is None:
        return {
            "account_ms": None,
            "account_by_part_ms": None,
            "idle_is_upper_bound": None,
            "idle_by_cause_ms": None,
            "functions": None,
            "other_gaps": None,
        }
    return {
        "account_ms": _account(breakdown.whole),
        "account_by_part_ms": {name: _account(each) for name, each in breakdown.parts.items()},
        "idle_is_upper_bound": breakdown.idle_is_upper_bound,
        "idle_by_cause_ms": {cause: _ms(ns) for cause, ns in breakdown.idle_causes_ns.items()},
        "functions": [
            {
                "location": each.site.location and _location(each.site.location),
                "inside": each.site.inside and _location(each.site.inside),
                "ms": _ms(each.ns),
            }
            for each in breakdown.functions
        ],
        "other_gaps": None if breakdown.other_work is None else _gaps(breakdown.other_work),
    }


def _gaps(other: OtherWork) -> list[keys.Gap]:
    return [{"after": after, "before": before, "ms": _ms(ns)} for (after, before), ns in other.gaps_ns.items()]


def _phase(phase: Phase) -> keys.Phase:
    slowest = None if phase.unheard else phase.slowest  # a missing rank may be the slowest
    return {
        "iterations": phase.iterations,
        "step_time_ms": _ms(slowest and phase.step_ns),
        "iteration_ms": {
            "median": _ms(slowest and slowest.median_ns),
            "mean": _ms(slowest and slowest.mean_ns),
            "min": _ms(slowest and slowest.min_ns),
            "p90": _ms(slowest and slowest.p90_ns),
            "max": _ms(slowest and slowest.max_ns),
        },
        "parts_ms": {name: _ms(part.ns) for name, part in phase.parts.items()},
        "waiting_ms": _ms(phase.waiting and phase.waiting.mean),
        **_breakdown(phase.breakdown),
        "tokens_per_s": phase.rates["tokens"],
        "flops_per_s": phase.rates["flops"],
        "samples_per_s": phase.rates["samples"],
        "generated_tokens_per_s": phase.rates["generated_tokens"],
        "mfu": phase.mfu,
        "hfu": phase.hfu,
        "steps": _rounded(phase.steps and phase.steps.per_iteration),
        "ms_per_step": _ms(phase.steps and phase.steps.each_ns),
        "time_to_first_token_ms": _ms(phase.steps and phase.steps.first_ns),
    }


def _ring_step(step: RingStep) -> keys.RingStep:
    return {
        "direction": step.direction,
        "step": step.step,
        "comm_ms": _ms(step.times.comm_ns),
        "compute_ms": _ms(step.times.compute_ns),
        "wait_ms": _ms(step.times.wait_ns),
        "total_ms": _ms(step.times.total_ns),
    }


def comparison_object(comparison: Comparison) -> comparison_keys.RunComparison:
    base, new = (cast(comparison_keys.ComparedRun, each) for each in comparison.runs)
    return {
        "version": VERSION,
        "outcome": comparison.outcome,
        "verdict": comparison.verdict,
        "time": _verdict(comparison.time),
        "memory": _verdict(comparison.memory),
        "threshold_percent": round(comparison.threshold * 100, 6),
        "phase": comparison.phase,
        "base": base,
        "new": new,
        "changes": list(map(_change, comparison.totals)),
        "places": list(map(_change, comparison.places)),
        "differences": [{"what": each.what, "base": each.base, "new": each.new} for each in comparison.differences],
        "kernels": comparison.kernels and kernel_comparison(comparison.kernels),
    }


def trace_comparison_object(verdict: Verdict, kernels: KernelComparison) -> comparison_keys.TraceComparison:
    return {
        "version": VERSION,
        "outcome": verdict.outcome,
        "verdict": verdict.text,
        "kernels": kernel_comparison(kernels),
    }


def _verdict(verdict: Verdict) -> comparison_keys.Verdict:
    return {"outcome": verdict.outcome, "text": verdict.text}


def _change(change: Change) -> comparison_keys.Change:
    scale = 1e6 if change.unit == "ns" else 1
    return {
        "name": change.name,
        "unit": "ms" if change.unit == "ns" else change.unit,
        "base": change.base / scale,
        "new": change.new / scale,
        "percent": None if change.share is None else round(change.share * 100, 3),
        "interval": None if change.interval is None else [each / scale for each in change.interval],
    }
