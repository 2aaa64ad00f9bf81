"""One phase of all ranks side by side, over the iterations after warm-up that every one of them timed."""

from __future__ import annotations

import functools
from typing import Callable

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.readers.record import Record
from rankprof.analysis.runs.detail_delay import detail_delay_ns
from rankprof.analysis.runs.run import Run
from rankprof.analysis.tables.iterations import Iterations
from rankprof.schema import CALL_KIND_SHIFT, INFERENCE


class Series:
    """Arrays are by iteration, then by position in `records`."""

    def __init__(self, run: Run, phase: str, records: list[Record] | None = None, numbers: Array | None = None) -> None:
        """It may be given only some of those ranks or iterations."""
        self.run, self.phase = run, phase
        self.records = records or [record for record in run.records if phase in record.phases]
        self.ranks = [record.rank for record in self.records]
        self.tables = [record.phases[phase] for record in self.records]
        if numbers is None:
            numbers = functools.reduce(_common, (table.numbers[table.timed] for table in self.tables))
        self.numbers = numbers
        self.rows = [self._rows_in(table) for table in self.tables]
        self.time_ns = self.column("device_ns")
        self.slowest_ns: Array = self.time_ns.max(axis=1, initial=0)

    def _rows_in(self, table: Iterations) -> Array | slice:
        first, last = table.numbers.searchsorted(self.numbers[[0, -1]]).tolist() if len(self) else (0, -1)
        return slice(first, last + 1) if last + 1 - first == len(self) else table.numbers.searchsorted(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def column(self, name: str) -> Array:
        return self._gathered(lambda table: table[name])

    def input_count(self, name: str) -> Array:
        """`tokens` or `samples`. The input of `generate` is its prompts, and not the tokens that it makes."""
        counts = self.column(name)
        if name == "tokens" and self.phase == INFERENCE:
            return np.where(np.isnan(self.column("generated_tokens")), counts, self.column("prompt_tokens"))
        return counts

    @functools.cached_property
    def input_sizes(self) -> list[Array]:
        """The largest rank's tokens, samples and FLOPs in each iteration, or zero. Each may explain more time."""
        counts = (self.input_count(name) for name in ("tokens", "samples", "flops"))
        return [np.nan_to_num(each, copy=False).max(axis=1, initial=0) for each in counts]

    @functools.cached_property
    def is_another_call(self) -> Array:
        """Which iterations of inference call another module than the one whose calls take most of the time."""
        found: Array = np.zeros(len(self), bool)
        if self.phase == INFERENCE and len(self):
            for kinds, times_ns in zip(self.column("flags").astype(int).T >> CALL_KIND_SHIFT, self.time_ns.T):
                found |= kinds != np.bincount(kinds, times_ns).argmax()
        return found & ~found.all()  # ranks that never call theirs together leave nothing else to go by

    def input_growth(self, early: slice | Array, late: slice | Array) -> float:
        """By what factor the inputs have grown between two stretches, by whichever measure has grown most."""
        ratios = [1.0]
        for sizes in self.input_sizes:
            before, after = (each[each > 0] for each in (sizes[early], sizes[late]))
            if len(before) > len(sizes[early]) / 2 and len(after) > len(sizes[late]) / 2:
                ratios.append(float(np.median(after) / np.median(before)))
        return max(ratios)

    def inputs_explain(self, quick: slice | Array, slow: slice | Array) -> bool:
        """Longer sequences, larger images or more layers to train are more work and no slowdown."""
        growth = self.input_growth(quick, slow)
        ratio = np.median(self.slowest_ns[slow]) / max(np.median(self.slowest_ns[quick]), 1)
        return bool(growth - 1 > max(ratio - 1, 0) / 3 or 1 < ratio <= 1.05 * growth**2 - 0.05)

    def cycle_ns(self) -> Array:
        """By rank: the mean time from the start of an iteration to the start of the next. It takes two iterations."""
        starts_ns = self.column("at_us") * 1000
        cycle_ns: Array = np.maximum(starts_ns[-1] - starts_ns[0], self.time_ns[:-1].sum(axis=0)) / (len(self) - 1)
        return cycle_ns

    @property
    def calls_overlap(self) -> bool:
        """If so, calls that were left out may fill the time between those that were recorded."""
        return any(record.calls_overlap(self.phase) for record in self.records)

    def between_ns(self) -> Array:
        """By rank: how much of `cycle_ns` is in no iteration."""
        between_ns: Array = np.maximum(self.cycle_ns() - self.time_ns[:-1].mean(axis=0), 0)
        return between_ns

    def part_ns(self, part: str) -> Array:
        return self._gathered(lambda table: table.part_ns(part))

    def _gathered(self, column_of: Callable[[Iterations], Array]) -> Array:
        values = np.empty((len(self.records), len(self)))
        for own, table, rows in zip(values, self.tables, self.rows):
            own[:] = column_of(table)[rows]
        return values.T

    @functools.cached_property
    def detailed(self) -> list[int]:
        """The numbers of the iterations that have detail on every rank."""
        common = set.intersection(*(set(record.detailed.get(self.phase, ())) for record in self.records))
        numbers: list[int] = _common(np.array(sorted(common), np.int64), self.numbers).tolist()
        return numbers

    @functools.cached_property
    def detail_delay_ns(self) -> Array:
        return detail_delay_ns(self.records, self.phase, self.numbers, self.slowest_ns)

    def time_in_ns(self, phase: str) -> Array:
        """The time in another phase's iterations, from the start of each of these to the start of the next."""
        spent_ns = np.zeros(self.time_ns.shape)
        for position, record in enumerate(self.records):
            if (other := record.phases.get(phase)) is not None:
                times_ns = np.fmax(other["device_ns"], other["host_ns"])
                spent_ns[:, position] = self.sum_by_iteration(position, other["at_us"], times_ns)
        return spent_ns

    def sum_by_iteration(self, position: int, at_us: Array, values: Array) -> Array:
        """Gives each of one rank's values to the iteration that had last begun at its moment."""
        table = self.tables[position]
        begun = table["at_us"].searchsorted(at_us, "right")
        sums: Array = np.bincount(begun, values, len(table) + 1)[1:][self.rows[position]]
        return sums


def _common(first: Array, second: Array) -> Array:
    return first if np.array_equal(first, second) else np.intersect1d(first, second, assume_unique=True)
