"""The tables about kernels that the terminal and the page both show."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankprof.analysis.kernel_report import KernelChange, KernelComparison, Kernels, RankKernels, Total
from rankprof.analysis.wording import counted, size_text

_NAME_WIDTH = 64
_CAUSES = {
    "host": "the host had not launched the next kernel",
    "device_sync": "the host had waited for the device, and had queued nothing",
    "data_loading": "the host was fetching a batch",
    "queued": "the next kernel was launched, but had not begun",
    "unknown": "the trace does not say",
}


class Section(NamedTuple):
    """Its first column is text, and the others are figures."""

    head: list[str]
    rows: list[list[str]]


class Block(NamedTuple):
    title: str
    sections: list[Section]


def _ms(ns: float | None) -> str:
    return "-" if ns is None else f"{ns / 1e6:,.3f}"


def _rate(per_s: float | None, unit: float) -> str:
    return "-" if per_s is None else f"{per_s / unit:,.{1 if per_s >= 10 * unit else 3}f}"


def _name(name: str) -> str:
    """What tells two kernels of one template apart is often deep in their names, so namespaces go first."""
    if len(name) > _NAME_WIDTH:
        name = re.sub(r"^void |\(anonymous namespace\)::|\b\w+::", "", name[:1000])
    return name if len(name) <= _NAME_WIDTH else f"{name[: _NAME_WIDTH - 3]}..."


def _cut(head: list[str], rows: list[list[str]], most: int) -> Section:
    return Section(head, rows[:most] + [[f"and {len(rows) - most} more", *[""] * (len(head) - 1)]] * (len(rows) > most))


def blocks(kernels: Kernels, most_rows: int, most_ranks: int) -> Iterator[Block]:
    """The straggler's details come first, or else those of the rank that computes longest."""
    straggler = kernels.straggler
    ordered = sorted(
        kernels.ranks, key=lambda each: (not straggler or each.rank != straggler.rank, -(each.work_ns or 0))
    )
    if timed := [each for each in ordered if each.time is not None]:
        head = ["rank", "steps", "span", "computing", "exposed comm", "copies", "idle", "overlapped"]
        shown = sorted(timed[: 2 * most_rows], key=lambda each: each.rank) + timed[2 * most_rows :]
        rows = [[str(each.rank), str(each.steps or "-"), *map(_ms, each.time or ())] for each in shown]
        yield Block("Device time over each rank's whole trace, in ms", [_cut(head, rows, 2 * most_rows)])
    if straggler is not None and straggler.kernels:
        head = ["name", "others, ms", "its own, ms", "change", "calls"]
        rows = [_change(each) for each in straggler.kernels]
        yield Block(
            f"Where rank {straggler.rank} takes longer than the other traced ranks", [_cut(head, rows, most_rows)]
        )
    for rank in ordered[:most_ranks]:
        what = "kernels" if rank.time else "trace has no kernels, so these are the host's operators, by self time"
        peak = "" if rank.peak_bytes is None else f" (peak memory {size_text(rank.peak_bytes)})"
        yield Block(f"Rank {rank.rank}'s {what}{peak}", [each for each in _details(rank, most_rows) if each.rows])


def _details(rank: RankKernels, most: int) -> Iterator[Section]:
    whole_ns = sum(each.ns for each in rank.kernels) or 1

    def totals(title: str, own: Sequence[Total], of_ns: int = whole_ns) -> Section:
        rows = [[_name(each.name), _ms(each.ns), f"{each.ns / of_ns:.0%}", str(each.calls)] for each in own]
        return _cut([title, "ms", "share", "count"], rows, most)

    idle_ns = sum(rank.idle_causes_ns.values()) or 1
    causes = [[_CAUSES[cause], _ms(ns), f"{ns / idle_ns:.0%}"] for cause, ns in rank.idle_causes_ns.items()]
    yield Section(["why the device idled", "ms", "share"], causes)
    yield totals("idle before a kernel of", rank.idle_before, idle_ns)
    yield totals("kernel" if rank.time else "operator", rank.kernels)
    yield totals("by category", rank.categories)
    yield totals("by launching operator", rank.operators)
    yield totals("by module", rank.modules)
    yield totals("by part, span or annotation", rank.ranges)
    matrices = [
        [
            _name(f"{each.name} {each.dtype or ''}"),
            "x".join(map(str, each.dims[each.dims[0] == 1 :])),
            _ms(each.ns),
            str(each.calls),
            _rate(each.flops_per_s, 1e12),
        ]
        for each in rank.matrices
    ]
    yield _cut(["matrix product", "[batch x] m x n x k", "ms", "count", "TFLOP/s"], matrices, most)
    collectives = [
        [
            _name(each.operation + ("" if each.group is None else f" of group {each.group}")),
            "-" if each.size_bytes is None else f"{each.size_bytes / 2**20:,.3f}",
            _ms(each.ns),
            str(each.calls),
            *(_rate(rate, 1e9) for rate in (each.bytes_per_s, each.bus_bytes_per_s, each.link_bytes_per_s)),
        ]
        for each in rank.collectives
    ]
    yield _cut(["collective", "MiB each", "ms", "count", "GB/s", "bus GB/s", "link GB/s"], collectives, most)


def _change(change: KernelChange) -> list[str]:
    share = f"{change.new_ns / change.base_ns - 1:+.1%}" if change.base_ns else "-"
    calls = " to ".join(dict.fromkeys(f"{round(each, 1):g}" for each in (change.base_calls, change.new_calls)))
    return [
        _name(change.name),
        _ms(change.base_ns),
        _ms(change.new_ns),
        share if change.kind == "changed" else change.kind,
        calls,
    ]


def comparison_block(comparison: KernelComparison, most_rows: int) -> Block:
    figures = ["base, ms", "new, ms", "change"]
    sections = [Section(["device", *figures], [_change(each)[:-1] for each in comparison.totals])]
    for kind in ("came", "went", "changed"):
        rows = [_change(each) for each in comparison.changes if each.kind == kind]
        sections.append(_cut([f"{comparison.of} that {kind}", *figures, "calls"], rows, most_rows))
    count = counted(len(comparison.changes), comparison.of[:-1])
    title = f"{count} came, went or changed. Times are for one {comparison.unit}, as a mean over the ranks"
    return Block(title, [each for each in sections if each.rows])
