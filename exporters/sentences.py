"""A report's figures in sentences, which the job's summary, the terminal and the page share."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from rankprof.analysis.report import GAP_TO_SLOWEST, Diagnosis, Part, Phase, Report, Steps
from rankprof.analysis.wording import (
    counted,
    duration_text,
    joined,
    memory_sentences,
    moment,
    part_name,
    percent_text,
    ranks,
    site_text,
    size_text,
    time_text,
    up_to,
)
from rankprof.schema import DENOISING, INFERENCE, OTHER

_MOST_RANKS = 8
_RATES = {"tokens": "{:,.0f} tokens/s", "samples": "{:,.1f} samples/s"}
_FLOP_UNITS = (1e15, "PFLOP/s"), (1e12, "TFLOP/s"), (1e9, "GFLOP/s"), (1e6, "MFLOP/s")
CAUSE_NAMES = {
    "python": "Python and kernel launches",
    "read": "reading values back",
    "data": "data loading",
    "gc": "garbage collection",
    "allocator": "the memory allocator",
    "io": "I/O or sleep",
    "lock": "waiting for locks",
    "launching": "torch-npu's launching thread",
    "rankprof": "rankprof itself",
}
_WALL_NAMES = {"lost_work": "lost work", "startup": "start-up", "between_attempts": "between attempts"}
_MOST_FUNCTIONS, _MOST_LAYERS = 3, 2
IDLE_IS_A_BOUND = "The idle times are upper bounds, since short kernels count as idle."
_LEAST_SHOWN = 0.01  # of the iteration
_LEAST_NS = 5000  # less is shown as 0.00 ms


def lead(diagnosis: Diagnosis) -> str:
    """What the verdict says besides its first finding."""
    return diagnosis.verdict.removesuffix(diagnosis.findings[0].message if diagnosis.findings else "").strip()


def headline(report: Report, status: str | None = None) -> str:
    devices = " and ".join(sorted({each.device.partition(":")[0][:20] for each in report.ranks.values()})[:3])
    status = status or report.status.replace("_", " ")
    return f"{report.config[:200]}, {counted(report.world_size, 'rank')} on {devices}, {status}"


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
    shown = ((name, part) for name, part in phase.parts.items() if abs(part.ns) >= _LEAST_NS)
    return (("gap to slowest rank" if name == GAP_TO_SLOWEST else name, part) for name, part in shown)


def recomputes(phase: Phase) -> bool:
    """Whether HFU is far enough above MFU to be worth showing."""
    return phase.mfu is not None and phase.hfu is not None and phase.hfu > 1.005 * phase.mfu


def rates(phase: Phase) -> Iterator[str]:
    known = [form.format(rate) for name, form in _RATES.items() if (rate := phase.rates[name]) is not None]
    if flops := phase.rates["flops"]:
        size, unit = next((each for each in _FLOP_UNITS if flops >= 0.9995 * each[0]), (1, "FLOP/s"))
        known.append(f"{flops / size:.3g} model {unit}" if size > 1 else f"{flops:,.0f} model {unit}")
    if known:
        whose = "During its calls, the job's" if phase.name == INFERENCE else "The job's"
        yield f"{whose} throughput is {joined(known)}."
    if phase.mfu is not None:
        with_recomputation = f" With recomputation, HFU is {phase.hfu:.1%}." if recomputes(phase) else ""
        yield f"MFU is {phase.mfu:.1%} of the devices' peak FLOP/s.{with_recomputation}"
    if phase.steps is not None:
        yield _steps(phase.steps)


def _steps(steps: Steps) -> str:
    each = "" if steps.each_ns is None else f", at {time_text(steps.each_ns)} each"
    if steps.of == DENOISING:
        return f"A call runs {steps.per_iteration:,.0f} denoising steps{each}."
    if steps.first_ns is None:
        return f"A rank generates for {steps.per_iteration:,.1f} steps per iteration{each}."
    more = f"{steps.per_iteration - 1:,.1f}".removesuffix(".0")
    following = "1 more step follows" if more == "1" else f"{more} more steps follow"
    return f"The first token takes {time_text(steps.first_ns)}, and {following}{each}."


def wall_shares(times_ns: dict[str, float]) -> Iterator[tuple[str, float, float]]:
    """The name, time and share of each that does not round to nothing."""
    total_ns = sum(times_ns.values()) or 1
    return ((_WALL_NAMES.get(name, name), ns, ns / total_ns) for name, ns in times_ns.items() if ns >= total_ns / 2000)


def wall(report: Report) -> Iterator[str]:
    if report.wall_ns:
        shares = ", ".join(f"{name} {share:.0%}" for name, _, share in wall_shares(report.wall_ns) if share >= 0.005)
        yield f"The run took {duration_text(sum(report.wall_ns.values()))}: {shares}."


def roles(report: Report) -> Iterator[str]:
    for role in report.roles[:_MOST_RANKS]:
        share = role.busy_share
        busy = "" if share is None else f" It is busy for {share:.0%} of the time, and idle for {1 - share:.0%}."
        processes = f"{role.processes} process{'es' * (role.processes > 1)}"
        yield f"Role {role.name[:80]} has {processes} ({role.status.replace('_', ' ')}).{busy}"


def spread(phase: Phase) -> Iterator[str]:
    if (slowest := phase.slowest) is not None and phase.iterations > 1:
        figures = ("median", slowest.median_ns), ("mean", slowest.mean_ns), ("90th percentile", slowest.p90_ns)
        middle = ", ".join(f"{name} {ns / 1e6:.2f}" for name, ns in figures if ns is not None)
        lead = "On their slowest rank, iterations" if len(phase.ranks) > 1 else "Iterations"
        yield f"{lead} took from {slowest.min_ns / 1e6:.2f} to {slowest.max_ns / 1e6:.2f} ms ({middle})."


def waiting(phase: Phase) -> Iterator[str]:
    if (each := phase.waiting) is not None and each.most >= _LEAST_NS:
        least, most = time_text(each.least), time_text(each.most)
        ends = f", from {least} on rank {each.least_rank} to {most} on rank {each.most_rank}" * (least != most)
        yield f"A rank waits {time_text(each.mean)} per iteration for communication{ends}."


def breakdown(phase: Phase) -> Iterator[str]:
    if phase.breakdown is None:
        return
    whole, _, causes_ns, functions, is_bound, _ = phase.breakdown
    least_ns = _LEAST_SHOWN * (phase.step_ns or 0)
    if causes := [
        f"{time_text(ns)} from {CAUSE_NAMES.get(cause, cause)}" for cause, ns in causes_ns.items() if ns >= least_ns
    ]:
        yield f"The device is idle for {up_to(is_bound)}{time_text(whole.idle_ns)} per iteration: {joined(causes)}."
    if is_bound:
        yield IDLE_IS_A_BOUND
    for each in functions[:_MOST_FUNCTIONS]:
        if each.ns >= least_ns:
            yield f"Outside the model, {time_text(each.ns)} per iteration goes to {site_text(*each.site)}."
    yield from other_work(phase)


def other_work(phase: Phase) -> Iterator[str]:
    if phase.breakdown is None or (other := phase.breakdown.other_work) is None:
        return
    gaps = [
        f"{time_text(ns)} after {part_name(earlier)} and before {part_name(later)}"
        for (earlier, later), ns in list(other.gaps_ns.items())[:_MOST_FUNCTIONS]
        if ns >= _LEAST_SHOWN * (phase.step_ns or 0)
    ]
    at_least = "at least " * phase.breakdown.idle_is_upper_bound
    computing = at_least + time_text(phase.breakdown.parts[OTHER].computing_ns or 0)
    where = f" That part takes {joined(gaps)}." * bool(gaps)
    host = "" if other.site is None else f" Meanwhile the host is mostly at {site_text(*other.site)}."
    yield f"The device computes for {computing} per iteration in the part other.{where}{host}"


def experts(report: Report) -> Iterator[str]:
    """The layers whose ranks differ most."""
    for layer in sorted(report.experts, key=lambda each: -max(each.received.values()))[:_MOST_LAYERS]:
        ordered = sorted(layer.received, key=layer.received.__getitem__)
        least, most = (f"{layer.received[rank]:,.0f}" for rank in (ordered[0], ordered[-1]))
        yield (
            f"The experts of {layer.name[-60:]} get from {least} tokens per iteration on rank {ordered[0]} "
            f"to {most} on rank {ordered[-1]}."
        )


def replay(report: Report) -> Iterator[str]:
    found = report.diagnosis
    if found is None or found.replay is None or not found.slowdown or len(report.ranks) < 2:
        return
    if (saved := 1 - 1 / found.slowdown) >= _LEAST_SHOWN:
        replayed = f"{counted(found.replay.iterations, 'iteration')}, with an error of {abs(found.replay.error):.1%}"
        share = percent_text(saved)
        yield f"Sharing all work evenly would save up to {share} of the time (from a replay of {replayed})."


def main_phase(report: Report) -> Iterator[str]:
    """What is said only of the main phase."""
    if (phase := report.main) is not None:
        yield from (*breakdown(phase), *spread(phase), *waiting(phase), *experts(report), *replay(report))


def memory(report: Report) -> Iterator[str]:
    if (peak := report.peak) is None:
        return
    if 1 < len(report.ranks) <= _MOST_RANKS:
        alike = collections.defaultdict(list)
        for rank, each in report.ranks.items():
            if each.peak_bytes is not None:
                alike[size_text(each.peak_bytes)].append(rank)
        yield f"Peak memory is {'; '.join(f'{size} on {ranks(numbers)}' for size, numbers in alike.items())}."
    else:
        least, median = size_text(peak.least), size_text(peak.median)
        rest = f" The lowest is {least} on rank {peak.least_rank}, and the median is {median}."
        yield f"Peak memory is {size_text(peak.most)} on rank {peak.most_rank}.{rest * (len(report.ranks) > 1)}"
    if peaks := report.ranks[peak.most_rank].device_peaks:
        sizes = [f"{size_text(size)} on {label[:20]}" for label, size in list(peaks.items())[:_MOST_RANKS]]
        yield f"  Rank {peak.most_rank}'s devices peak at {joined(sizes)}."
    if (snapshot := report.ranks[peak.most_rank].at_peak) is not None:
        held = memory_sentences(snapshot)
        if held or snapshot.iteration is not None:
            yield " ".join([f"  Rank {peak.most_rank} reached its peak {moment(snapshot)}.", *held])
