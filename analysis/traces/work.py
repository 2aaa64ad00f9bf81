"""A trace's kernels, each joined to the operator, module, annotation and step that launched it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.traces import categories, model
from rankprof.analysis.traces.intervals import innermost, self_times_ns
from rankprof.analysis.traces.model import UNKNOWN, Collective, Events, Label, Product, Trace
from rankprof.analysis.traces.operands import MATRIX_OPERATORS


class Sort(NamedTuple):
    """What the kernels with one label and one launching operator have in common."""

    label: Label
    operator: str | None
    category: str

    @property
    def name(self) -> str:
        """Ascend numbers each call of a collective in its name."""
        name = self.label.name
        return name.partition("__")[0] if name.startswith("hcom_") else name

    @property
    def type(self) -> str:
        return self.label.type or self.operator or categories.short_name(self.label.name)


class MatrixCall(NamedTuple):
    event: int
    ns: int
    product: Product | None


class Work:
    """In a trace with no kernels, the host's operators stand in for them, each with its self time."""

    def __init__(self, trace: Trace) -> None:
        self.trace, ranges = trace, trace.ranges
        self.on_host = not len(trace.events.start_ns)
        self.events, labels = trace.events, trace.labels
        if self.on_host:
            is_call = ranges.kind == model.COLLECTIVE_CALL
            self.operator = self._call = own = np.flatnonzero((ranges.kind == model.OPERATOR) | is_call)
            start_ns, thread, unknown = ranges.start_ns[own], ranges.thread[own], np.full(len(own), UNKNOWN)
            self.events = Events(start_ns, ranges.end_ns[own], ranges.name[own], thread, start_ns, thread, unknown)
            calls = set(ranges.name[is_call].tolist())
            kinds = (model.COMMUNICATION if place in calls else model.COMPUTE for place in range(len(trace.names)))
            labels = list(map(Label, trace.names, kinds))
            self.ns = self_times_ns(ranges, ranges.kind == model.OPERATOR)[own]
        else:
            self.operator, self._call = self._around(model.OPERATOR), self._around(model.COLLECTIVE_CALL)
            self.ns = self.events.end_ns - self.events.start_ns
        self.kind = np.array([label.kind for label in labels], np.int64)[self.events.label]
        width = len(trace.names) + 1
        pairs, self.sort = np.unique(self.events.label * width + self.names_of(self.operator) + 1, return_inverse=True)
        names = [None, *trace.names]
        self.sorts = [_sort(labels[pair // width], names[pair % width]) for pair in pairs.tolist()]
        self.step = self._steps()

    def _around(self, *kinds: int) -> Array:
        ranges = self.trace.ranges
        return innermost(ranges, np.isin(ranges.kind, kinds), self.events.launch_ns, self.events.thread)

    def names_of(self, places: Array) -> Array:
        """The name of each of these ranges, as a place in the trace's names."""
        return np.asarray(np.append(self.trace.ranges.name, UNKNOWN)[places])

    def modules(self) -> Array:
        return self._around(model.MODULE)

    def annotations(self) -> Array:
        """Backward runs on a thread of its own, inside an annotation that the training thread has open."""
        ranges, kinds = self.trace.ranges, (model.ANNOTATION, model.LOADER)
        own, on_training_thread = self._around(*kinds), np.isin(ranges.thread, ranges.thread[ranges.kind == model.STEP])
        outer = innermost(ranges, np.isin(ranges.kind, kinds) & on_training_thread, self.events.launch_ns)
        return np.where(own == UNKNOWN, outer, own)

    def step_ranges(self) -> dict[int, int]:
        """The number of each step, by the place of its range."""
        ranges = self.trace.ranges
        places = np.flatnonzero(ranges.kind == model.STEP).tolist()
        matches = ((place, model.STEP_NAME.fullmatch(self.trace.names[ranges.name[place]])) for place in places)
        return {place: int(match[1]) for place, match in matches if match}

    def _steps(self) -> Array:
        events, ranges, steps = self.events, self.trace.ranges, self.step_ranges()
        at_ns = np.where(events.launch_ns == UNKNOWN, events.start_ns, events.launch_ns)
        numbers = np.full(len(ranges.kind) + 1, UNKNOWN)
        numbers[list(steps)] = list(steps.values())
        own = np.where(
            events.step == UNKNOWN, numbers[innermost(ranges, ranges.kind == model.STEP, at_ns)], events.step
        )
        # A device runs behind its host, so a kernel with no launch goes by the kernels on both sides of it.
        is_sure = (events.launch_ns != UNKNOWN) | (events.step != UNKNOWN)
        sure, unsure = np.flatnonzero(is_sure), np.flatnonzero(~is_sure)
        if len(sure) and len(unsure):
            sure = sure[np.argsort(events.start_ns[sure], kind="stable")]
            after, around = np.searchsorted(events.start_ns[sure], events.start_ns[unsure]), own[sure]
            earlier, later = np.append(UNKNOWN, around)[after], np.append(around, UNKNOWN)[after]
            own[unsure] = np.where((earlier == later) & (earlier != UNKNOWN), earlier, own[unsure])
        return own

    def span_ns(self, chosen: Array) -> tuple[int, int]:
        """From the first of these kernels to the last.

        Newer Ascend profilers also count as idle the time out to the device's first and last copy or event. In their
        sums for a step, that is only the time after the last kernel, and only if the host is then still in the step.
        """
        events, ranges = self.events, self.trace.ranges
        start_ns, end_ns = int(events.start_ns[chosen].min()), int(events.end_ns[chosen].max())
        if self.trace.notes.idle_edges_ns is None:
            return start_ns, end_ns
        first_ns, last_ns = self.trace.notes.idle_edges_ns
        if not len(step_ends_ns := ranges.end_ns[ranges.kind == model.STEP]):
            return min(start_ns, first_ns), max(end_ns, last_ns)
        is_last = end_ns == events.end_ns.max() and end_ns < step_ends_ns.max()
        return start_ns, max(end_ns, last_ns) if is_last else end_ns

    def in_order(self, chosen: Array) -> list[int]:
        places = np.flatnonzero(chosen)
        return list(places[np.argsort(self.events.start_ns[places], kind="stable")].tolist())

    def collectives(self) -> Iterator[tuple[int, Collective]]:
        """A call that launched several kernels does not say how its data was shared among them."""
        notes, places = self.trace.notes, self.in_order(self.kind == model.COMMUNICATION)
        calls = self._call[places].tolist()
        launched = collections.Counter(calls)
        for place, call in zip(places, calls):
            called = notes.called_collectives.get(call, Collective())
            known = notes.collectives.get(place) or (
                called if launched[call] == 1 else called._replace(size_bytes=None)
            )
            name = self.sorts[self.sort[place]].name
            operation = known.operation or categories.operation_of(name) or categories.short_name(name)
            yield place, known._replace(operation=operation)

    def matrix_calls(self) -> Iterator[MatrixCall]:
        """An operator may split one product over several kernels. They count as one call, named after the longest."""
        notes, calls = self.trace.notes, dict[int, list[int]]()
        is_matmul = np.array([each.category == categories.MATMUL for each in self.sorts], bool)
        for place in self.in_order(is_matmul[self.sort]):
            sort = self.sorts[self.sort[place]]
            is_shared = place not in notes.products and sort.operator in MATRIX_OPERATORS
            calls.setdefault(int(self.operator[place]) if is_shared else ~place, []).append(place)
        for operator, places in calls.items():
            lengths = [int(self.ns[place]) for place in places]
            longest = places[lengths.index(max(lengths))]
            yield MatrixCall(longest, sum(lengths), notes.products.get(longest) or notes.called_products.get(operator))


def _sort(label: Label, operator: str | None) -> Sort:
    if label.kind == model.COMMUNICATION:
        category = categories.COMMUNICATING
    elif label.kind == model.COPY:
        category = "memory_init" if "memset" in label.name.lower() else categories.MOVEMENT
    elif label.type is not None:
        category = categories.category_of_type(label.type)
    else:
        category = categories.category_of(label.name, operator)
    return Sort(label, operator, category)
