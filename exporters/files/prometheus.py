"""One rank's latest figures in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.schema import ALL_PARTS
from rankprof.text import encodable

# For each metric: its help, and its figures, each with a scale and any label of its own.
_GAUGES: dict[str, tuple[str, list[tuple[str, float, dict[str, str]]]]] = {
    "iteration": ("The number of the latest finished iteration.", [("iteration", 1, {})]),
    "iteration_seconds": ("That iteration's time.", [("iteration_ms", 1e-3, {})]),
    "part_seconds": ("Its time in each part.", [(f"{part}_ms", 1e-3, {"part": part}) for part in ALL_PARTS]),
    "waiting_seconds": ("Waiting for transfers, in the latest iteration with detail.", [("waiting_ms", 1e-3, {})]),
    "tokens_per_second": ("This rank's tokens over the iteration's time.", [("tokens_per_s", 1, {})]),
    "flops_per_second": ("This rank's model FLOPs over the iteration's time.", [("flops_per_s", 1, {})]),
    "memory_bytes": ("Memory.", [(f"{kind}_bytes", 1, {"kind": kind}) for kind in ("peak", "allocated", "reserved")]),
}


def render(labels: dict[str, str], phases: dict[str, dict[str, float]], now_s: float, ended: bool) -> str:
    """The file outlives a rank that is killed, so it never says that the rank runs. It says when it was written."""
    name = "updated_timestamp_seconds"
    lines = [*_head(name, "When the rank last wrote these figures."), _sample(name, labels, now_s)]
    if ended:
        lines += [*_head("running", "0 once the profile has ended."), _sample("running", labels, 0)]
    for name, (about, figures) in _GAUGES.items():
        samples = [
            _sample(name, {**labels, "phase": phase, **own}, latest[figure] * scale)
            for phase, latest in phases.items()
            for figure, scale, own in figures
            if figure in latest
        ]
        lines += [*_head(name, about), *samples] if samples else []
    return "\n".join(lines) + "\n"


def _head(name: str, about: str) -> Iterator[str]:
    yield f"# HELP rankprof_{name} {about}"
    yield f"# TYPE rankprof_{name} gauge"


def _sample(name: str, labels: dict[str, str], value: float) -> str:
    escapes = {ord("\\"): r"\\", ord('"'): r"\"", ord("\n"): r"\n"}
    pairs = ",".join(f'{key}="{encodable(text).translate(escapes)}"' for key, text in labels.items())
    return f"rankprof_{name}{{{pairs}}} {value:.15g}"
