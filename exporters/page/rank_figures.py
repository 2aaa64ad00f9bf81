"""The figures that set a run's ranks side by side. Each is None if the run has nothing to show in it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from rankprof.analysis.report import Part, RankTimes, Report, RingProfile
from rankprof.analysis.wording import ranks as ranks_text
from rankprof.analysis.wording import size_text
from rankprof.exporters import sentences
from rankprof.exporters.page.elements import (
    Bar,
    Cell,
    Code,
    Figure,
    Number,
    Plot,
    Row,
    Table,
    bar,
    ms,
    number,
    percent,
    size_unit,
    stacked,
    table,
)
from rankprof.schema import FINISHED

_PART_COLOURS = {
    "data": "orange",
    "forward": "sky",
    "backward": "blue",
    "recompute": "green",
    "optimizer": "pink",
    "checkpoint": "yellow",
    "gc": "red",
    "graph": "purple",
    "generation": "teal",
    "forward_no_grad": "olive",
    "prefill": "sky",
    "decode": "blue",
    "denoising": "green",
}
_BESIDE_A_FINDING, _IN_A_SECTION = 8, 12  # rows
_MOST_RINGS = 12


def rank_cell(rank: int) -> Number:
    return Number(str(rank), rank)


def _work_bar(whole: Part, parts: dict[str, Part]) -> Bar | None:
    """Ranks that wait for each other all take the same time, so each part is drawn without its waiting."""
    sizes = [
        (name, _PART_COLOURS.get(name, "grey"), part.ns if whole.work_ns is None else part.work_ns)
        for name, part in parts.items()
    ]
    return stacked([*sizes, ("waiting", "hatched", whole.waiting_ns)]) if parts else bar(whole.ns)


def _time_cells(whole: Part, parts: dict[str, Part]) -> list[Cell]:
    return [_work_bar(whole, parts), ms(whole.work_ns), ms(whole.waiting_ns), ms(whole.ns)]


def _work_ns(times: RankTimes) -> float:
    return times.whole.work_ns or times.whole.ns


def work(report: Report, blamed: list[int]) -> Figure | None:
    """Of a large job it has some of the blamed ranks, and an even spread of the others from most work to least."""
    if report.main is None or not (times := report.main.ranks):
        return None
    ordered = sorted(times, key=lambda rank: -_work_ns(times[rank]))
    named = set(blamed)
    chosen = [rank for rank in ordered if rank in named][: _BESIDE_A_FINDING // 2]
    others = [rank for rank in ordered if rank not in named] or ordered[len(chosen) :]
    count = min(len(others), _BESIDE_A_FINDING - len(chosen))
    chosen += (others[place * (len(others) - 1) // max(count - 1, 1)] for place in range(count))
    chosen = ordered if len(ordered) <= _BESIDE_A_FINDING else chosen
    rows = [
        Row([rank_cell(rank), *_time_cells(times[rank].whole, times[rank].parts)[:3]], rank, rank in named)
        for rank in sorted(chosen)
    ]
    if times[ordered[0]].whole.work_ns is None:
        caption = "Waiting is not known, so each part includes it."
    else:
        caption = "The rank that works longest sets the pace, and the others wait for it."
    caption += f" These are {len(chosen)} of the {len(times):,} ranks." * (len(chosen) < len(times))
    return Figure("A mean iteration on each rank", caption, [table(("Rank", "", "Work, ms", "Waiting, ms"), rows)])


def heat_map(report: Report, first: str = "work") -> Figure | None:
    if report.charts is None or len(report.ranks) < 2:
        return None
    first = first if first in report.charts.maps else next(iter(report.charts.maps))
    caption = "A slow rank is a row that stands out, and a slow iteration is a column."
    return Figure("Each rank in each iteration", caption, [Plot("ranks", {"first": first})])


def every_rank(report: Report, blamed: Collection[int]) -> Figure | None:
    """In a large job the blamed ranks come first, and then those that work longest."""
    times = {} if report.main is None else report.main.ranks
    stages = {rank: each.number for each in (report.charts.stages if report.charts else ()) for rank in each.ranks}
    name, unit = size_unit(each.peak_bytes for each in report.ranks.values())
    is_over = all(each.state == FINISHED for each in report.ranks.values())
    rows = []
    for rank, each in report.ranks.items():
        own = times.get(rank)
        cells = [
            rank_cell(rank),
            *([None] * 4 if own is None else _time_cells(own.whole, own.parts)),
            number(each.peak_bytes, ",.2f", unit),
            number(stages.get(rank)),
            Code(each.host[:60]),
            each.device[:20],
            None if is_over else each.state[:120],
        ]
        rows.append(Row(cells, rank, rank in blamed))
    if len(rows) > _IN_A_SECTION:
        rows.sort(key=lambda row: (not row.is_marked, -_work_ns(times[row.rank]) if row.rank in times else 0))
    titles = "Rank", "", "Work, ms", "Waiting, ms", "Time, ms", f"Peak, {name}", "Stage", "Host", "Device", "State"
    said = [] if report.main is None else sentences.waiting(report.main)
    caption = " ".join([*said, *sentences.replay(report), "Click a rank for its details, or a heading to sort."])
    return Figure("All ranks", caption, [table(titles, rows, _IN_A_SECTION)]) if rows else None


def states(report: Report, blamed: list[int]) -> Table:
    """Of some of the blamed ranks, and some others."""
    named = set(blamed)
    chosen = [rank for rank in report.ranks if rank in named][:4] + [rank for rank in report.ranks if rank not in named]
    rows = []
    for rank in chosen[:_BESIDE_A_FINDING]:
        own = report.ranks[rank]
        rows.append(Row([rank_cell(rank), own.state[:120], Code(own.host[:60])], rank, rank in named))
    return table(("Rank", "State", "Host"), rows)


def rings(report: Report) -> Iterator[Figure]:
    for place, ring in enumerate(report.rings[:_MOST_RINGS]):
        waits = [each.wait for each in ring.steps if each.wait is not None]
        rank = max(waits, key=lambda each: each.most).most_rank if waits else ring.means[0].rank
        if (figure := ring_map(report, place, "wait" if waits else "total", rank)) is not None:
            yield figure._replace(is_folded=place > 0)
        if (figure := _ring_medians(ring)) is not None:
            yield figure._replace(is_folded=place > 0)


def ring_map(report: Report, place: int, first: str, rank: int | None = None) -> Figure | None:
    """It may open with one rank's steps beside it."""
    if report.charts is None or place >= len(report.charts.rings):
        return None
    caption = "Each cell is one rank's mean over the run. Click a row for that rank's steps."
    plot = Plot("ring", {"ring": place, "first": first, "rank": rank})
    return Figure(f"Each rank in each step of the {report.rings[place].about}", caption, [plot])


def _ring_medians(ring: RingProfile) -> Figure | None:
    rows = []
    for place, (direction, step, times, wait) in enumerate(ring.steps):
        sizes = stacked([("compute", "blue", times.compute_ns), ("wait", "hatched", times.wait_ns)])
        longest = (ms(wait.most), rank_cell(wait.most_rank)) if wait and wait.most else (None, None)
        rank = wait.most_rank if wait and wait.most else None
        rows.append(Row([Number(f"{direction} {step}", place), sizes, *map(ms, times), *longest], rank))
    if all(ns is None for step in ring.steps for ns in step.times):
        return None
    titles = "Step", "", "Comm", "Compute", "Wait", "Total", "Longest wait", "On rank"
    caption = "Times are in ms, and each is the median over the ranks."
    return Figure(f"The steps of the {ring.about}", caption, [table(titles, rows, shown=8)])


def stages(report: Report, marked: int | None = None) -> Figure | None:
    if report.charts is None or not report.charts.stages:
        return None
    rows = [
        Row(
            [rank_cell(each.number), *_time_cells(each.whole, each.parts)[:3], ranks_text(each.ranks)],
            each.ranks[0],
            each.number == marked,
        )
        for each in report.charts.stages
    ]
    caption = "The stage that works longest sets the pace. Waiting includes the pipeline's bubble."
    titles = "Stage", "", "Work, ms", "Waiting, ms", "Ranks"
    return Figure("A mean iteration on each stage", caption, [table(titles, rows, shown=16)])


def links(report: Report, ends: list[int]) -> Figure | None:
    """The link between those two ranks, among the links that carry the same."""
    every = report.charts.links if report.charts else []
    slow = max((each for each in every if list(each[:2]) == ends), key=lambda each: each.wire_ns, default=None)
    if slow is None:
        return None
    alike = [each for each in every if (each.size_bytes, each.between_hosts) == (slow.size_bytes, slow.between_hosts)]
    rows = []
    for each in sorted(alike, key=lambda each: -each.wire_ns):
        speed = number(each.size_bytes, ".3g", each.wire_ns) if each.wire_ns else None
        sizes = bar(each.wire_ns, "red" if each is slow else "blue")
        link = Number(f"{each.sender} to {each.receiver}", each.sender)
        rows.append(Row([link, sizes, ms(each.wire_ns), speed], each.sender, each is slow))
    size = "" if slow.size_bytes is None else f" of {size_text(slow.size_bytes)}"
    caption = f"Each bar is the median time of a transfer{size} from one rank to another."
    return Figure("Time on each link", caption, [table(("Ranks", "", "ms", "GB/s"), rows, _BESIDE_A_FINDING)])


def experts(report: Report, layer_name: str | None = None, blamed: Collection[int] = ()) -> Figure | None:
    """Of the named layer, or else of the one whose fullest rank gets most."""
    layers = [each for each in report.experts if each.name == layer_name] or report.experts
    if not layers:
        return None
    layer = max(layers, key=lambda each: max(each.received.values()))
    whole = sum(layer.received.values())
    rows = [
        Row(
            [rank_cell(rank), bar(count, "red" if rank in blamed else "blue"), number(count), percent(count, whole)],
            rank,
            rank in blamed,
        )
        for rank, count in sorted(layer.received.items(), key=lambda pair: -pair[1])
    ]
    caption = f"These are the tokens that {layer.name[-80:]} routes to each rank's experts in an iteration."
    return Figure("Tokens for the experts", caption, [table(("Rank", "", "Tokens", "Share"), rows, _BESIDE_A_FINDING)])
