"""What changed from one run to another, and whether chance can explain it. Time and memory each get a verdict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

from rankprof.analysis.comparing.changes import Change, change_of
from rankprof.analysis.comparing.places import Side, changed_places
from rankprof.analysis.kernel_report import KernelComparison
from rankprof.analysis.mapping import Mapper, one_by_one
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import FEWEST_ITERATIONS
from rankprof.analysis.runs.run import Run
from rankprof.analysis.runs.series import Series
from rankprof.analysis.wording import ranks, sentence, size_text, time_text
from rankprof.schema import CRASHED, HUNG, OUT_OF_MEMORY, TRAIN

REGRESSION, NO_REGRESSION, UNDECIDED = "regression", "no_regression", "undecided"
_COUNTS = {"tokens": "tokens", "flops": "FLOPs", "samples": "samples", "real_tokens": "real tokens"}


class Difference(NamedTuple):
    what: str
    base: Any
    new: Any


class Verdict(NamedTuple):
    outcome: str
    text: str


class Comparison(NamedTuple):
    runs: tuple[dict[str, Any], dict[str, Any]]  # the base's and the new one's id, config, status and iterations
    threshold: float
    outcome: str
    verdict: str
    time: Verdict
    memory: Verdict
    phase: str | None
    totals: list[Change]
    places: list[Change]
    differences: list[Difference]
    kernels: KernelComparison | None = None  # if both runs have captures


def compare(base: Run, new: Run, threshold: float, mapper: Mapper = one_by_one) -> Comparison:
    spent = {name: Series(base, name).slowest_ns.sum() for name in base.phases if name in new.phases}
    phase = max(spent, key=lambda name: (name == TRAIN, spent[name]), default=None)
    pair = None if phase is None else (Side(base, phase, mapper), Side(new, phase, mapper))
    counts = [0, 0] if pair is None else [each.phase.iterations for each in pair]
    differences, totals, places = list(_differences(base, new)), list[Change](), list[Change]()
    time = Verdict(UNDECIDED, "The runs have no phase in common, so their times cannot be compared.")
    if unheard := [rank for run in (base, new) for rank in run.unheard_in(phase or TRAIN)]:
        time = Verdict(UNDECIDED, f"There is no record of {ranks(unheard)}, which may be the slowest.")
    elif pair is not None:
        few = f"The runs have {counts[0]} and {counts[1]} iterations after warm-up"
        time = Verdict(UNDECIDED, f"{few}, and each needs at least {FEWEST_ITERATIONS}.")
        if all(counts):
            totals, judged = _speeds(pair, differences)
            places = list(changed_places(pair))
            time = _time_verdict(judged, threshold) if min(counts) >= FEWEST_ITERATIONS else time
    peaks = list(_peaks(base, new))
    memory = (
        _memory_verdict(peaks[0], threshold) if peaks else Verdict(UNDECIDED, "The peak memory of a run is not known.")
    )
    failed = new.status in (CRASHED, HUNG, OUT_OF_MEMORY) and base.status not in (CRASHED, HUNG, OUT_OF_MEMORY)
    outcome = REGRESSION if failed or memory.outcome == REGRESSION else time.outcome
    lead = f"Regression: the new run's status is {new.status}" if failed else _lead(time, memory)
    models = "".join(
        f" The runs are of different models: {each.base} and {each.new}."
        for each in differences
        if each.what == "model"
    )
    verdict = f"{lead}.{models} {time.text} {memory.text}"
    one, other = (
        {"run_id": run.id, "config": run.config, "status": run.status, "iterations": count}
        for run, count in zip((base, new), counts)
    )
    return Comparison(
        (one, other), threshold, outcome, verdict, time, memory, phase, totals + peaks, places, differences
    )


def _lead(time: Verdict, memory: Verdict) -> str:
    if memory.outcome == REGRESSION:
        with_time = {
            REGRESSION: "Regression in time and in memory",
            NO_REGRESSION: "Regression in memory, but not in time",
        }
        return with_time.get(time.outcome, "Regression in memory")
    return {REGRESSION: "Regression in time", NO_REGRESSION: "No regression", UNDECIDED: "Undecided"}[time.outcome]


def _speeds(pair: tuple[Side, Side], differences: list[Difference]) -> tuple[list[Change], list[Change]]:
    """Gives the times and rates, and those of them that say whether the job is slower. It adds to the differences."""
    base, new = pair
    times_ns = base.series.slowest_ns, new.series.slowest_ns
    times = [
        change_of(
            f"{name} iteration", tuple(getattr(each.phase.slowest, f"{name}_ns") for each in pair), *times_ns, figure
        )
        for name, figure in (("median", np.median), ("mean", np.mean))
    ]
    steps_ns = base.phase.step_ns or 1, new.phase.step_ns or 1
    step, rates, ratios = change_of("", steps_ns, *times_ns), {}, {}
    for name, words in _COUNTS.items():
        before, after = (each.phase.counts[name] for each in pair)
        if not (before and after) and base.series.ranks == new.series.ranks and base.report.config == new.report.config:
            (before, after), words = (each.on_a_rank(name) for each in pair), f"one rank's {words}"
        if before and after:
            # A rate is as uncertain as the time.
            bounds = [after / max(step.base + ns, 1) * 1e9 - before / step.base * 1e9 for ns in step.interval or ()]
            figures = before / step.base * 1e9, after / step.new * 1e9
            rates[name] = Change(f"{words} per second", "per_s", *figures, (bounds[1], bounds[0]) if bounds else None)
            ratios[name] = after / before
            if abs(ratios[name] - 1) > 0.01:
                differences.append(Difference(f"{words} per iteration", round(before), round(after)))
        elif name not in ("real_tokens", "flops") and bool(before) != bool(after):
            differences.append(Difference(f"{_COUNTS[name]} counted", bool(before), bool(after)))
    units = _units_of_work(ratios, base.pads_to_fit != new.pads_to_fit)
    judged = [each for unit in units for each in ([rates[unit]] if abs(ratios.get(unit, 1) - 1) > 0.01 else times)]
    return [*times, *rates.values()], judged


def _units_of_work(ratios: dict[str, float], padding_changed: bool) -> list[str]:
    """With other batches, time per iteration says nothing of speed. Padding is no work, though it counts as tokens."""
    same_samples = abs(ratios.get("samples", 0) - 1) <= 0.01
    if "samples" in ratios and abs(ratios.get("tokens", 0) / ratios["samples"] - 1) <= 0.01:
        return ["samples"]  # they have the same shape
    if "real_tokens" in ratios:  # the same data, shuffled, gives a few percent more or fewer
        return ["samples" if same_samples and abs(ratios["real_tokens"] - 1) < 0.1 else "real_tokens"]
    if "samples" in ratios:
        is_padding = "tokens" not in ratios or padding_changed or (same_samples and ratios["tokens"] < 1)
        return ["samples" if is_padding else "tokens"]
    return ["tokens", "iterations"] if padding_changed else ["tokens"]


def _moved(change: Change) -> str:
    """Such as "the mean iteration time rose by 5.0% (2.00 ms)"."""
    share, difference = change.share or 0, abs(change.new - change.base)
    name = f"the {change.name} time" if change.unit == "ns" else change.name
    if abs(share) < 0.0005:
        return f"{name} did not change"
    amount = {"ns": f" ({time_text(difference)})", "bytes": f" ({size_text(difference)})"}.get(change.unit, "")
    return f"{name} {'rose' if share > 0 else 'fell'} by {abs(share):.1%}{amount}"


def _time_verdict(judged: list[Change], threshold: float) -> Verdict:
    def text(changes: list[Change]) -> str:
        return sentence(" and ".join(map(_moved, dict.fromkeys(changes))))

    limit = f"the threshold of {threshold * 100:g}%"
    certain = [each for each in judged if each.worsening[0] > threshold]
    if certain and {each.unit for each in certain} != {each.unit for each in judged}:
        return Verdict(UNDECIDED, f"{text(judged)} The padding may have changed, and samples were not counted.")
    if certain:
        return Verdict(REGRESSION, f"{text(certain)} That is past {limit}.")
    if any(each.worsening[1] > threshold for each in judged) or judged[0].worsening[2] > max(2 * threshold, 0.1):
        doubtful = [each for each in judged if each.worsening[2] > threshold]
        noise = f"The times are too noisy to tell whether that is past {limit}, so run more iterations."
        return Verdict(UNDECIDED, f"{text(doubtful)} {noise}")
    if all(each.worsening[2] < 0 and each.worsening[1] < -threshold for each in judged):
        return Verdict(NO_REGRESSION, f"The new run is faster. {text(judged[:1])}")
    return Verdict(NO_REGRESSION, f"{text(judged[:1])[:-1]}, so the new run stays within {limit}.")


def _memory_verdict(peak: Change, threshold: float) -> Verdict:
    if peak.worsening[0] > threshold:
        return Verdict(REGRESSION, f"{sentence(_moved(peak))} That is past the threshold of {threshold * 100:g}%.")
    return Verdict(NO_REGRESSION, sentence(_moved(peak)))


def _peaks(base: Run, new: Run) -> Iterator[Change]:
    """The highest peak; then the rank whose own changed most, if that is another story. A peak has no spread."""
    before, after = ({each.rank: each.peak_bytes for each in run.records if each.peak_bytes} for run in (base, new))
    if before and after:
        highest = max(before.values()), max(after.values())
        yield Change("peak memory", "bytes", *highest, (highest[1] - highest[0],) * 2)
        changes = {rank: after[rank] - before[rank] for rank in before.keys() & after.keys()}
        rank = max(sorted(changes), key=lambda rank: abs(changes[rank]), default=None)
        if rank is not None and abs(changes[rank] - min(changes.values(), key=abs)) > 0.01 * highest[0]:
            yield Change(f"peak memory of rank {rank}", "bytes", before[rank], after[rank], (changes[rank],) * 2)


def _differences(base: Run, new: Run) -> Iterator[Difference]:
    def each_of(run: Run, of: Callable[[Record], Any]) -> str:
        return ", ".join(sorted({str(of(record)) for record in run.records})[:4])

    # Under another layout, a rank holds another share of the same model.
    same_shards = base.world_size == new.world_size and base.label.layout.sizes == new.label.layout.sizes
    (one, one_size), (other, other_size) = ((run.workload["model"], run.workload["parameters"]) for run in (base, new))
    if one and other and (one != other or (same_shards and one_size and other_size and one_size != other_size)):
        sizes = (f" of {size} parameters" if size else "" for size in (one_size, other_size))
        yield Difference("model", *(f"{name}{size}" for name, size in zip((one, other), sizes)))
    described: dict[str, Callable[[Run], Any]] = {
        "trainable bytes": lambda run: run.records[0].fact("trainable_bytes", int) if same_shards else None,
        "script": lambda run: run.workload["script"],
        "first batch": lambda run: run.workload["batch"],
    }
    both = (Difference(what, of(base), of(new)) for what, of in described.items())
    yield from (each for each in both if None not in each and each.base != each.new)
    facts: dict[str, Callable[[Run], Any]] = {
        "config": lambda run: run.config,
        "world size": lambda run: run.world_size,
        "ranks recorded": lambda run: "all" if not run.missing_ranks else len(run.records),
        "hardware": lambda run: each_of(
            run, lambda record: record.fact("hardware", str) or record.device.partition(":")[0]
        ),
        "hosts": lambda run: len({record.header.host for record in run.records}),
        "torch": lambda run: each_of(run, lambda record: record.header.versions.get("torch")),
        "barrier mode": lambda run: bool(run.records[0].header.settings.get("barrier")),
        "phases": lambda run: ", ".join(sorted(run.phases)[:8]),
        **{f"meta {key}": (lambda run, key=key: run.meta.get(key)) for key in sorted({*base.meta, *new.meta})},
    }
    yield from (Difference(what, of(base), of(new)) for what, of in facts.items() if of(base) != of(new))


def trace_verdict(kernels: KernelComparison, threshold: float) -> Verdict:
    """A trace has too few steps to tell a change from chance, so this goes by the threshold alone."""
    if not kernels.totals or not (span := kernels.totals[0]).base_ns:
        return Verdict(
            UNDECIDED, "Cannot decide: the traces have no kernels, so only the host's operators are compared."
        )
    share = span.new_ns / span.base_ns - 1
    change = f"the device's time for one {kernels.unit} changed by {share:+.1%}, and the threshold is {threshold:.1%}"
    outcome, lead = (REGRESSION, "Regression") if share > threshold else (NO_REGRESSION, "No regression")
    return Verdict(outcome, f"{lead}: {change}. Traces have too few steps to tell a change from noise.")
