"""The commands' `--json`. The manual gives the keys of each."""

from __future__ import annotations

from typing import Any

from rankprof.analysis.comparing.changes import Change
from rankprof.analysis.comparing.comparison import Comparison, Verdict
from rankprof.analysis.kernel_report import KernelComparison
from rankprof.analysis.report import (
    Account,
    Breakdown,
    Finding,
    Goodput,
    Phase,
    Report,
    RingStep,
    Role,
    RunEntry,
    TraceReport,
)
from rankprof.exporters.files.kernels_json import comparison_keys, kernel_keys

VERSION = 1


def _rounded(value: float | None, scale: float = 1) -> float | None:
    return None if value is None else round(float(value) / scale, 4)


def _ms(ns: float | None) -> float | None:
    return _rounded(ns, 1e6)


def report_object(report: Report) -> dict[str, Any]:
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
        "bounding_role": report.roles[0].name
        if report.roles and None not in [each[-1] for each in report.roles]
        else None,
        **kernel_keys(report.kernels),
        "missing_ranks": report.missing_ranks,
        "notes": report.notes,
    }


def trace_report_object(report: TraceReport) -> dict[str, Any]:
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


def _wall(times_ns: dict[str, float] | None) -> dict[str, Any]:
    if not times_ns or not (total_ns := sum(times_ns.values())):
        return {"wall_s": None, "shares": None}
    return {"wall_s": _rounded(total_ns, 1e9), "shares": {name: ns / total_ns for name, ns in times_ns.items()}}


def _role(role: Role) -> dict[str, Any]:
    shares = {
        "busy": _rounded(role.busy_share),
        "idle": None if role.busy_share is None else _rounded(1 - role.busy_share),
    }
    return {"role": role.name, "processes": role.processes, "run_ids": role.run_ids, "status": role.status, **shares}


def goodput_object(goodput: Goodput) -> dict[str, Any]:
    advice = goodput.advice
    return {
        "version": VERSION,
        "attempts": [
            {
                **{key: getattr(each, key) for key in ("run_id", "status", "iterations", "ended_by", "hosts")},
                "start_s": _rounded(each.start_ns, 1e9),
                **_wall(each.times_ns),
            }
            for each in goodput.attempts
        ],
        **_wall(goodput.times_ns),
        "recurring_hosts": goodput.recurring_hosts,
        "checkpoint_s": _rounded(advice and advice.cost_ns, 1e9),
        "checkpoint_interval_s": _rounded(advice and advice.interval_ns, 1e9),
        "best_checkpoint_interval_s": _rounded(advice and advice.best_interval_ns, 1e9),
        "notes": goodput.notes,
    }


def list_object(entries: list[RunEntry]) -> dict[str, Any]:
    keys = [key for key in RunEntry._fields if not key.endswith("_ns")]
    times = ({"start_s": _rounded(each.start_ns, 1e9), "wall_s": _rounded(each.wall_ns, 1e9)} for each in entries)
    runs = [{**{key: getattr(each, key) for key in keys}, **own} for each, own in zip(entries, times)]
    return {"version": VERSION, "runs": runs}


def _finding(finding: Finding) -> dict[str, Any]:
    fields = {key: getattr(finding, key) for key in ("kind", "ranks", "message", "slowdown", "evidence", "advice")}
    location = {} if finding.location is None else {"location": finding.location._asdict()}
    return {**fields, "slowdown": _rounded(finding.slowdown), **location, **finding.details}


def _by_rank(values: dict[int, float]) -> dict[str, float | None]:
    return {str(rank): _rounded(value) for rank, value in sorted(values.items())}


def _account(account: Account) -> dict[str, float | None]:
    return {field.removesuffix("_ns"): _ms(ns) for field, ns in account._asdict().items()}


def _breakdown(breakdown: Breakdown | None) -> dict[str, Any]:
    if breakdown is None:
        return dict.fromkeys(("account_ms", "account_by_part_ms", "idle_by_cause_ms", "functions"))
    return {
        "account_ms": _account(breakdown.whole),
        "account_by_part_ms": {name: _account(each) for name, each in breakdown.parts.items()},
        "idle_by_cause_ms": {cause: _ms(ns) for cause, ns in breakdown.idle_causes_ns.items()},
        "functions": [
            {**{key: frame and frame._asdict() for key, frame in each.site._asdict().items()}, "ms": _ms(each.ns)}
            for each in breakdown.functions
        ],
    }


def _phase(phase: Phase) -> dict[str, Any]:
    slowest = None if phase.unheard else phase.slowest  # a missing rank may be the slowest
    return {
        "iterations": phase.iterations,
        "step_time_ms": _ms(slowest and phase.step_ns),
        "iteration_ms": {
            name: _ms(slowest and getattr(slowest, f"{name}_ns")) for name in ("median", "mean", "min", "p90", "max")
        },
        "parts_ms": {name: _ms(part.ns) for name, part in phase.parts.items()},
        "waiting_ms": _ms(phase.waiting and phase.waiting.mean),
        **_breakdown(phase.breakdown),
        **{f"{name}_per_s": phase.rates[name] for name in ("tokens", "flops", "samples", "generated_tokens")},
        "mfu": phase.mfu,
        "hfu": phase.hfu,
        "steps": _rounded(phase.steps and phase.steps.per_iteration),
        "ms_per_step": _ms(phase.steps and phase.steps.each_ns),
        "time_to_first_token_ms": _ms(phase.steps and phase.steps.first_ns),
    }


def _ring_step(step: RingStep) -> dict[str, Any]:
    times = {f"{field[:-3]}_ms": _ms(ns) for field, ns in step.times._asdict().items()}
    return {"direction": step.direction, "step": step.step, **times}


def comparison_object(comparison: Comparison) -> dict[str, Any]:
    return {
        "version": VERSION,
        "outcome": comparison.outcome,
        "verdict": comparison.verdict,
        "time": comparison.time._asdict(),
        "memory": comparison.memory._asdict(),
        "threshold_percent": round(comparison.threshold * 100, 6),
        "phase": comparison.phase,
        **dict(zip(("base", "new"), comparison.runs)),
        "changes": list(map(_change, comparison.totals)),
        "places": list(map(_change, comparison.places)),
        "differences": [each._asdict() for each in comparison.differences],
        **comparison_keys(comparison.kernels),
    }


def trace_comparison_object(verdict: Verdict, kernels: KernelComparison) -> dict[str, Any]:
    return {"version": VERSION, "outcome": verdict.outcome, "verdict": verdict.text, **comparison_keys(kernels)}


def _change(change: Change) -> dict[str, Any]:
    scale = 1e6 if change.unit == "ns" else 1
    return {
        "name": change.name,
        "unit": "ms" if change.unit == "ns" else change.unit,
        "base": change.base / scale,
        "new": change.new / scale,
        "percent": None if change.share is None else round(change.share * 100, 3),
        "interval": None if change.interval is None else [each / scale for each in change.interval],
    }
