"""What a run's record tells the models: the job's shape, its peaks and their breakdown, its parts and its transfers."""

from __future__ import annotations

import collections
import statistics
from typing import Any

from rankprof.analysis.figures.engine import report_from, totals_of, with_details
from rankprof.analysis.mapping import one_by_one
from rankprof.analysis.predicting.hugging_face import shape_in
from rankprof.analysis.predicting.job import Choice, Refusal, is_valid
from rankprof.analysis.predicting.measurement import Measurement, choice_named
from rankprof.analysis.readers.record import Record
from rankprof.analysis.report import Phase
from rankprof.analysis.runs.detection import coordinates_of
from rankprof.analysis.runs.layout import Layout
from rankprof.analysis.runs.run import Run
from rankprof.analysis.tables.transfers import Wire
from rankprof.schema import BACKWARD, FORWARD, OPTIMIZER, OUT_OF_MEMORY, RECOMPUTE, TRAIN, UNTIMED, MemorySnapshot

_MOST_RANKS_IN_DETAIL = 64  # detail takes long to read
_ROUNDING_BYTES = 64 << 20  # by which an allocator may ask the device for more than a request
_MODEL_PARTS = (FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER)


def measurement_of(run: Run) -> Measurement:
    folder = str(run.records[0].path.parent)
    choice = _choice(run, folder)
    measured = Measurement(choice, folder, described=_described(run, choice))
    if run.status == OUT_OF_MEMORY:
        measured.ran_out = True
        for record in run.records:
            if (held := record.snapshot(OUT_OF_MEMORY)) is not None and held.allocated_bytes:
                _raise(measured.needed_bytes, _stage(record, choice), held.allocated_bytes + (held.request_bytes or 0))
                _note_capacity(measured, held, held.reserved_bytes)
        return measured
    in_detail = run.records if run.world_size <= _MOST_RANKS_IN_DETAIL else []
    report = report_from(with_details(totals_of(run), in_detail, one_by_one))
    if report.main is None or report.main.name != TRAIN or not report.main.iterations:
        raise Refusal(f"{folder} has no timed iteration of training")
    if not run.missing_ranks and all(each.has_reached_peak for each in report.ranks.values()):
        measured.reserved_bytes = max(each.reserved_bytes or 0 for each in report.ranks.values()) or None
        for record in run.records:
            rank, stage = report.ranks[record.rank], _stage(record, choice)
            _note_capacity(measured, rank.at_peak, rank.reserved_bytes)
            if _raise(measured.peaks_bytes, stage, rank.peak_bytes or 0) and (held := rank.at_peak) is not None:
                # Gradients that are freed after each step are only partly there at the peak.
                gradient_bytes = held.gradient_bytes if measured.described.get("gradient_buffer") else None
                measured.state_bytes[stage] = held.parameter_bytes, gradient_bytes, held.optimizer_bytes
    if not report.main.unheard:
        _add_times(measured, report.main, in_detail)
        _add_batch(measured, report.main)
    return measured


def _raise(sizes: dict[int, float], stage: int, size_bytes: int) -> bool:
    if is_higher := size_bytes > sizes.get(stage, 0):
        sizes[stage] = size_bytes
    return is_higher


def _choice(run: Run, folder: str) -> Choice:
    if run.label.contradiction:
        raise Refusal(f"the label of {folder} contradicts its job: {run.label.contradiction}")
    seen, micro_batch = run.label.layout, None
    try:
        named = choice_named(run.config, run.world_size)
        seen, micro_batch = Layout.of({**named.layout.sizes, **seen.sizes}, named.layout.recomputes), named.micro_batch
    except ValueError:  # a label need not be a layout
        pass
    if not seen.sizes or seen.recomputes is None:
        raise Refusal(f"the layout of {folder} is not known; set RANKPROF_CONFIG to one such as dp2-tp1-pp4-cp1-RC")
    # A framework may count the ranks of `ep` within `dp`.
    layout = Layout.of({"tp": 1, "pp": 1, "cp": 1, **seen.sizes, "dp": 1}, seen.recomputes)
    if run.world_size % layout.ranks():
        raise Refusal(f"{folder} folds ep over tp or cp, which the prediction does not cover")
    return Choice(layout._replace(dp=run.world_size // layout.ranks()), micro_batch)


def _stage(record: Record, choice: Choice) -> int:
    stages = choice.ranks(("pp",))
    return min(coordinates_of(record).get("pp", record.rank * stages // choice.ranks()), stages - 1)


def _note_capacity(measured: Measurement, held: MemorySnapshot | None, reserved_bytes: int | None) -> None:
    """What other processes and libraries leave of the device. If a request failed that had room, there is a quota."""
    if held is not None and held.device_total_bytes and held.device_used_bytes and reserved_bytes:
        free_bytes = held.device_total_bytes - max(held.device_used_bytes, reserved_bytes)
        has_quota = held.request_bytes is not None and free_bytes > held.request_bytes + _ROUNDING_BYTES
        own_bytes = reserved_bytes + (0 if has_quota else free_bytes)
        measured.capacity_bytes = min(own_bytes, measured.capacity_bytes or own_bytes)


def _described(run: Run, choice: Choice) -> dict[str, Any]:
    facts = [fact for record in run.records if (fact := record.fact("model_shape", dict))]
    fact = {key: value for each in reversed(facts) for key, value in each.items()}
    config, described = fact.get("hugging_face"), {}
    if isinstance(config, dict):
        described = {**shape_in(config), "sequence_parallel": False, "fused_kernels": False}
    shapes = run.workload["batch"]
    tokens = shapes.get("input_ids") if isinstance(shapes, dict) and fact else None
    if isinstance(tokens, list) and len(tokens) == 2 and all(is_valid("sequence", each) for each in tokens):
        described["micro_batch"] = tokens[0]
        if choice.ranks(("cp",)) == 1 or not config:  # Megatron splits a sequence before the model gets it
            described["sequence"] = tokens[1] * choice.ranks(("cp",))
    described.update({key: value for key, value in fact.items() if is_valid(key, value)})
    if isinstance(fact.get("uncovered"), str):
        described["uncovered"] = fact["uncovered"][:100]
    hosts = collections.Counter(record.header.host for record in run.records)
    if len(hosts) > 1 and not run.missing_ranks:
        described["ranks_per_node"] = max(hosts.values())
    if choice.micro_batch is not None:
        described.pop("micro_batch", None)
    return described


def _add_batch(measured: Measurement, phase: Phase) -> None:
    described, samples, tokens = measured.described, phase.counts.get("samples"), phase.counts.get("tokens")
    if samples and tokens and "sequence" in described and abs(tokens / samples / described["sequence"] - 1) > 0.01:
        described.setdefault("uncovered", "sequences whose length varies")
    if samples and "layers" in described and is_valid("global_batch", round(samples)):
        described.setdefault("global_batch", round(samples))
    at_once = measured.choice.ranks(("dp", "ep")) * (measured.choice.micro_batch or described.get("micro_batch", 0))
    if at_once and described.get("global_batch", 0) >= at_once:
        described["micro_batches"] = described["global_batch"] // at_once


def _add_times(measured: Measurement, phase: Phase, records: list[Record]) -> None:
    measured.iteration_ns = phase.step_ns
    works_ns = {name: phase.parts[name].work_ns for name in _MODEL_PARTS if name in phase.parts}
    if works_ns.get(FORWARD) and None not in works_ns.values():
        measured.working_ns = sum(filter(None, works_ns.values()))
        measured.optimizer_ns = works_ns.get(OPTIMIZER) or None
    measured.on_wire_ns = _on_wire_ns(records)


def _on_wire_ns(records: list[Record]) -> float | None:
    """A rank's transfers in one iteration, without the time that they waited for peers."""
    shared = set.intersection(*(set(record.detailed.get(TRAIN, ())) for record in records)) if records else set()
    for number in sorted(shared, reverse=True)[:3]:
        found = [(each.rank, *pair) for each in records for pair in each.details(TRAIN, (number,))]
        if len(found) < len(records) or any(
            iteration.flags & UNTIMED or detail.dropped for _, iteration, detail in found
        ):
            continue
        wire = Wire((rank, detail) for rank, _, detail in found)
        wires = [[each.on_wire for each in wire.transfers(rank, detail).values()] for rank, _, detail in found]
        if all(own and None not in own for own in wires):
            return statistics.fmean(sum(row.device_ns or 0 for row in own if row is not None) for own in wires)
    return None
