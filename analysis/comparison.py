"""What changed from one run to another, and whether chance can explain it."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.folders import Progress
from rankprof.analysis.replay.sample import KINDS, Sample
from rankprof.analysis.replay.work import Work
from rankprof.analysis.ring import passes_in
from rankprof.analysis.run import Run
from rankprof.analysis.series import Series, main_series
from rankprof.analysis.timings import FEWEST_ITERATIONS
from rankprof.schema import CRASHED, HUNG, OUT_OF_MEMORY, RING

REGRESSION, NO_REGRESSION, UNDECIDED = "regression", "no_regression", "undecided"
_RESAMPLES = 2000
_MOST_VALUES = 500
_MOST_PLACES = 4  # of each kind
_MOST_RING_RANKS = 16
_LEAST_SHARE = 0.005  # of the iteration, for a place to be worth a line


class Change(NamedTuple):
    name: str
    unit: str  # `ns`, `bytes` or `per_s`
    base: float
    new: float
    interval: tuple[float, float] | None  # of new less base, at 95%; None if there is no telling

    @property
    def share(self) -> float | None:
        return self.new / self.base - 1 if self.base else None


class Difference(NamedTuple):
    what: str
    base: Any
    new: Any


class Comparison(NamedTuple):
    base: Run
    new: Run
    threshold: float
    outcome: str
    causes: list[Change]  # those past the threshold, or that may be
    phase: str | None
    iterations: tuple[int, int]
    totals: list[Change]
    places: list[Change]
    differences: list[Difference]
    failed: bool  # the new run did, and the base did not


def change_of(name: str, base: Array, new: Array, figure: Callable[..., Any] = np.median, unit: str = "ns") -> Change:
    """Neighbouring iterations are alike, so they are resampled in blocks."""
    base, new = base[~np.isnan(base)], new[~np.isnan(new)]
    if min(len(base), len(new)) < FEWEST_ITERATIONS:
        return Change(name, unit, float(figure(base)) if len(base) else 0, float(figure(new)) if len(new) else 0, None)
    chance = np.random.default_rng(0)
    spread = _resampled(new, figure, chance) - _resampled(base, figure, chance)
    difference = float(figure(new) - figure(base))
    low, high = np.quantile(spread - np.median(spread), [0.025, 0.975]).tolist()
    # Resampling a few values understates their spread.
    widening = 1 + 4 / min(len(base), len(new))
    return Change(
        name, unit, float(figure(base)), float(figure(new)), (difference + low * widening, difference + high * widening)
    )


def _resampled(values: Array, figure: Callable[..., Any], chance: np.random.Generator) -> Array:
    if len(values) > _MOST_VALUES:
        values = np.array([figure(each) for each in np.array_split(values, _MOST_VALUES)])
    block = max(1, round(len(values) ** (1 / 3)))
    starts = chance.integers(len(values), size=(_RESAMPLES, math.ceil(len(values) / block), 1))
    figures: Array = figure(values[(starts + np.arange(block)).reshape(_RESAMPLES, -1) % len(values)], axis=1)
    return figures


def compare(base: Run, new: Run, threshold: float, progress: Progress = lambda *_: None) -> Comparison:
    lead = main_series([Series(base, phase) for phase in base.phases if phase in new.phases])
    pair = None if lead is None else (lead, Series(new, lead.phase))
    totals, places, gated = [], [], []
    differences = list(_differences(base, new, pair))
    if pair is not None and len(pair[0]) and len(pair[1]):
        times = [each.slowest_ns for each in pair]
        totals = [
            change_of("median iteration", times[0], times[1]),
            change_of("mean iteration", times[0], times[1], np.mean),
        ]
        rates = list(_rates(pair, totals[1]))
        # With other batches, time per iteration says nothing of speed.
        by_tokens = any(each.what == "tokens per iteration" for each in differences)
        gated = [each for each in rates if each.name == "tokens per second"] if by_tokens else []
        gated, totals = gated or list(totals), totals + rates
        places = list(_places(pair, _LEAST_SHARE * totals[0].base, progress))
    memory = list(_memory(base, new))
    failed = _failed(new) and not _failed(base)
    bounds = [(each, *_worsening(each)) for each in (*gated, *memory[:1])]
    certain = [each for each, least, _ in bounds if least > threshold]
    doubtful = [each for each, _, most in bounds if most > threshold]
    enough = bool(gated) and gated[0].interval is not None
    likely = [
        each for each in doubtful if _worsening(each._replace(interval=(each.new - each.base,) * 2))[0] > threshold
    ]
    too_noisy = bool(gated) and _worsening(gated[0])[1] > max(2 * threshold, 0.1)
    outcome = REGRESSION if certain or failed else UNDECIDED if likely or too_noisy or not enough else NO_REGRESSION
    counts = (0, 0) if pair is None else (len(pair[0]), len(pair[1]))
    causes = certain or likely or (doubtful if outcome == UNDECIDED else [])
    phase = None if lead is None else lead.phase
    return Comparison(
        base, new, threshold, outcome, causes, phase, counts, totals + memory, places, differences, failed
    )


def _failed(run: Run) -> bool:
    return run.status in (CRASHED, HUNG, OUT_OF_MEMORY)


def _worsening(change: Change) -> tuple[float, float]:
    """The least and the most, as shares."""
    if change.interval is None or not change.base:
        return -math.inf, math.inf
    low, high = (each / change.base for each in change.interval)
    return (-high, -low) if change.unit == "per_s" else (low, high)


def _rates(pair: tuple[Series, Series], mean: Change) -> Iterator[Change]:
    """A rate is as uncertain as the mean time."""
    for name, base, new in zip(("tokens per second", "FLOPs per second"), *(each.throughput[:2] for each in pair)):
        if base and new and mean.new:
            bounds = [new * mean.new / max(mean.base + ns, 1) - base for ns in mean.interval or ()]
            yield Change(name, "per_s", base, new, (bounds[1], bounds[0]) if bounds else None)


def _memory(base: Run, new: Run) -> Iterator[Change]:
    """The highest peak; then the rank whose own changed most, if that is another story. A peak has no spread."""
    before, after = ({each.rank: each.peak_bytes for each in run.records if each.peak_bytes} for run in (base, new))
    if before and after:
        highest = max(before.values()), max(after.values())
        yield Change("peak memory", "bytes", *highest, (highest[1] - highest[0],) * 2)
        changes = {rank: after[rank] - before[rank] for rank in before.keys() & after.keys()}
        rank = max(sorted(changes), key=lambda rank: abs(changes[rank]), default=None)
        if rank is not None and abs(changes[rank] - min(changes.values(), key=abs)) > 0.01 * highest[0]:
            yield Change(f"peak memory of rank {rank}", "bytes", before[rank], after[rank], (changes[rank],) * 2)


def _places(pair: tuple[Series, Series], least_ns: float, progress: Progress) -> Iterator[Change]:
    samples = [Sample(each, progress) for each in pair]
    parts = [{part: each.part_ns(part).mean(axis=1) for part in each.mean_parts_ns} for each in pair]
    for both, sample in zip(parts, samples):
        both.update({"waiting": sample.waiting_ns.mean(axis=1)} if len(sample) else {})
    for base, new in (parts, _work(samples), list(map(_ring_steps, samples))):
        shifts = {name: abs(_mean(new[name]) - _mean(base[name])) for name in base if name in new}
        largest = sorted((name for name in shifts if shifts[name] > least_ns), key=lambda name: -shifts[name])
        changes = (change_of(name, base[name], new[name], np.mean) for name in largest[: 4 * _MOST_PLACES])
        clear = [each for each in changes if each.interval is not None and each.interval[0] * each.interval[1] > 0]
        yield from clear[:_MOST_PLACES]


def _mean(values: Array) -> float:
    return float(np.nanmean(values)) if not np.isnan(values).all() else math.nan


def _work(samples: list[Sample]) -> list[dict[str, Array]]:
    """The work of ranks that changed unlike the rest. A part's time cannot show those, as the others wait in it."""
    base, new = samples
    if base.series.ranks != new.series.ranks or len(base.series.ranks) < 2 or not (len(base) and len(new)):
        return [{}, {}]
    work_ns = [Work(sample).own_ns for sample in samples]
    shift_ns = work_ns[1].mean(axis=0) - work_ns[0].mean(axis=0)
    odd = np.abs(shift_ns) > 2 * np.abs(shift_ns).min(axis=0)
    chosen = [
        np.unravel_index(cell, odd.shape) for cell in np.argsort(-np.abs(shift_ns * odd), axis=None)[: 4 * _MOST_PLACES]
    ]
    return [
        {
            f"rank {base.series.ranks[at]}'s work in {KINDS[kind]}": each[:, at, kind]
            for at, kind in chosen
            if odd[at, kind]
        }
        for each in work_ns
    ]


def _ring_steps(sample: Sample) -> dict[str, Array]:
    """For each sampled iteration, the mean over passes and ranks."""
    series, times = sample.series, collections.defaultdict[str, dict[int, list[float]]](dict)
    for record in (
        series.records[:: math.ceil(len(series.records) / _MOST_RING_RANKS)] if sample.step.max(initial=-1) >= 0 else ()
    ):
        for _, detail in record.details(series.phase, sample.numbers):
            for each in (each for each in passes_in(detail.rows) if each.method == RING and not each.recomputed):
                for step, step_times in enumerate(each.steps):
                    for field, ns in zip(("comm", "compute", "wait"), step_times):
                        name = f"ring {each.direction} step {step} {field}"
                        times[name].setdefault(detail.number, []).append(math.nan if ns is None else ns)
    return {name: np.array([np.mean(own) for own in by_number.values()]) for name, by_number in times.items()}


def _differences(base: Run, new: Run, pair: tuple[Series, Series] | None) -> Iterator[Difference]:
    def each_of(run: Run, of: Callable[[Any], Any]) -> str:
        return ", ".join(sorted({str(of(record)) for record in run.records})[:4])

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
    if pair is not None:
        before, after = (_tokens(series) for series in pair)
        if (before is None) != (after is None):
            yield Difference("tokens counted", before is not None, after is not None)
        elif before and after and abs(after / before - 1) > 0.01:
            yield Difference("tokens per iteration", round(before), round(after))


def _tokens(series: Series) -> float | None:
    rate = series.throughput.tokens_per_s
    return None if rate is None else rate * float(series.time_ns.mean(axis=0).max()) / 1e9
