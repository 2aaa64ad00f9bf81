"""A report's figures in sentences, which the job's summary, the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterator

from rankprof.analysis.report import GAP_TO_SLOWEST, Part, Phase, Report, Steps
from rankprof.analysis.wording import contents, counted, duration_text, moment, site_text, size_text, time_text
from rankprof.schema import DENOISING

_MOST_RANKS = 8
_RATES = {"tokens": "{:,.0f} tokens/s", "samples": "{:,.1f} samples/s", "flops": "{:.3g} model FLOP/s"}
_CAUSE_NAMES = {
    "python": "Python and launches",
    "read": "reads from the device",
    "data": "data loading",
    "gc": "garbage collection",
    "allocator": "the allocator",
    "io": "I/O or sleep",
    "lock": "locks",
}
_WALL_NAMES = {"lost_work": "lost work", "startup": "start-up", "between_attempts": "between attempts"}
_MOST_FUNCTIONS, _MOST_LAYERS = 3, 2
_LEAST_SHOWN = 0.01  # of the iteration


def headline(report: Report, status: str | None = None) -> str:
    devices = " and ".join(sorted({each.device.partition(":")[0][:20] for each in report.ranks.values()})[:3])
    return f"{report.config[:200]}, {counted(report.world_size, 'rank')} on {devices}, {status or report.status}"


def step_time(phase: Phase) -> str:
    if phase.step_ns is None:
        return f"{phase.name[:80]}: no iteration was timed on all its ranks after warm-up"
    whose = (
        "mean"
        if len(phase.ranks) == 1 and not phase.unheard
        else f"slowest {'recorded ' * bool(phase.unheard)}rank's mean"
    )
    count = f"{phase.iterations:,} iteration{'s' * (phase.iterations != 1)}"
    return f"{phase.name[:80]}: {phase.step_ns / 1e6:.2f} ms per iteration, the {whose} over {count}"


def parts(phase: Phase) -> Iterator[tuple[str, Part]]:
    """Those that do not round to nothing, with the names that they are shown by."""
    shown = ((name, part) for name, part in phase.parts.items() if abs(part.ns) >= 5000)
    return (("gap to slowest rank" if name == GAP_TO_SLOWEST else name, part) for name, part in shown)


def rates(phase: Phase) -> Iterator[str]:
    if known := [form.format(rate) for name, form in _RATES.items() if (rate := phase.rates[name]) is not None]:
        yield f"{', '.join(known)} for the job"
    if phase.mfu is not None:
        recomputes = phase.hfu is not None and phase.hfu > 1.005 * phase.mfu
        yield f"MFU {phase.mfu:.1%}{f', and HFU {phase.hfu:.1%} with recomputation' if recomputes else ''}"
    if phase.steps is not None:
        yield _steps(phase.steps)


def _steps(steps: Steps) -> str:
    each = "" if steps.each_ns is None else f", at {time_text(steps.each_ns)} each"
    if steps.of == DENOISING:
        return f"{steps.per_iteration:,.0f} denoising steps in a call{each}"
    if steps.first_ns is None:
        return f"a rank generates for {steps.per_iteration:,.1f} steps in an iteration{each}"
    return f"the first token takes {time_text(steps.first_ns)}, and {steps.per_iteration - 1:,.1f} more follow{each}"


def wall_shares(times_ns: dict[str, float]) -> Iterator[tuple[str, float, float]]:
    """The name, time and share of each that does not round to nothing."""
    total_ns = sum(times_ns.values()) or 1
    return ((_WALL_NAMES.get(name, name), ns, ns / total_ns) for name, ns in times_ns.items() if ns >= total_ns / 2000)


def wall(report: Report) -> Iterator[str]:
    if report.wall_ns:
        shares = ", ".join(f"{name} {share:.0%}" for name, _, share in wall_shares(report.wall_ns) if share >= 0.005)
        yield f"the run's {duration_text(sum(report.wall_ns.values()))}: {shares}"


def roles(report: Report) -> Iterator[str]:
    for role in report.roles[:_MOST_RANKS]:
        busy = "" if role.busy_share is None else f", busy {role.busy_share:.0%}, idle {1 - role.busy_share:.0%}"
        yield f"role {role.name[:80]}: {role.processes} process{'es' * (role.processes > 1)}, {role.status}{busy}"


def spread(phase: Phase) -> Iterator[str]:
    if (slowest := phase.slowest) is not None:
        figures = zip(("median", "mean", "least", "90% under", "most"), slowest[2:])
        times = ", ".join(f"{name} {ns / 1e6:.2f}" for name, ns in figures if isinstance(ns, float))
        yield f"each iteration on its slowest rank, ms: {times}"


def waiting(phase: Phase) -> Iterator[str]:
    if (each := phase.waiting) is not None and each.most:
        least, most = (
            f"{time_text(each.least)} on rank {each.least_rank}",
            f"{time_text(each.most)} on rank {each.most_rank}",
        )
        yield f"a rank waits {time_text(each.mean)} for transfers in an iteration: from {least} to {most}"


def breakdown(phase: Phase) -> Iterator[str]:
    if phase.breakdown is None:
        return
    whole, _, causes_ns, functions = phase.breakdown
    least_ns = _LEAST_SHOWN * (phase.step_ns or 0)
    if causes := [
        f"{_CAUSE_NAMES.get(cause, cause)} {ns / 1e6:.2f}" for cause, ns in causes_ns.items() if ns >= least_ns
    ]:
        yield f"the device is idle for {time_text(whole.idle_ns)}: {', '.join(causes)}"
    for each in functions[:_MOST_FUNCTIONS]:
        if each.ns >= least_ns:
            yield f"outside the model, {time_text(each.ns)}: {site_text(*each.site)}"


def experts(report: Report) -> Iterator[str]:
    """The layers whose ranks differ most."""
    for layer in sorted(report.experts, key=lambda each: -max(each.received.values()))[:_MOST_LAYERS]:
        ranks = sorted(layer.received, key=layer.received.__getitem__)
        received = " to ".join(f"{layer.received[rank]:,.0f} on rank {rank}" for rank in (ranks[0], ranks[-1]))
        yield f"tokens for the experts of {layer.name[-60:]}: from {received}"


def replay(report: Report) -> Iterator[str]:
    if (
        (found := report.diagnosis) is not None
        and found.replay is not None
        and found.slowdown
        and len(report.ranks) > 1
    ):
        replayed = f"{counted(found.replay.iterations, 'iteration')} replayed, off by {found.replay.error:+.1%}"
        yield f"iterations take {found.slowdown:.2f} times as long as with the work shared evenly ({replayed})"


def memory(report: Report) -> Iterator[str]:
    if (peak := report.peak) is None:
        return
    if 1 < len(report.ranks) <= _MOST_RANKS:
        sizes = (
            f"{rank}: {each.peak_bytes / 2**20:.1f}"
            for rank, each in report.ranks.items()
            if each.peak_bytes is not None
        )
        yield f"peak memory by rank, MiB: {', '.join(sizes)}"
    else:
        rest = f", down to {size_text(peak.least)} on rank {peak.least_rank}; the median is {size_text(peak.median)}"
        yield f"peak memory: {size_text(peak.most)} on rank {peak.most_rank}{rest * (len(report.ranks) > 1)}"
    if peaks := report.ranks[peak.most_rank].device_peaks:
        sizes = (f"{label[:20]}: {size_bytes / 2**20:.1f}" for label, size_bytes in list(peaks.items())[:_MOST_RANKS])
        yield f"  rank {peak.most_rank}'s peak by device, MiB: {', '.join(sizes)}"
    if (snapshot := report.ranks[peak.most_rank].at_peak) is not None:
        yield f"  rank {peak.most_rank}'s peak came {moment(snapshot)}: {contents(snapshot)}"
