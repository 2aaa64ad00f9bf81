"""One view of `rankprof top`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.diagnosis import Diagnosis
from rankprof.analysis.rank_status import ALIVE, Fate
from rankprof.exporters.report_text import findings_lines, headline, phase_lines, wrapped
from rankprof.exporters.wording import counted, time_text
from rankprof.schema import BACKWARD, DATA, FORWARD, OTHER
from rankprof.text import one_line

_PARTS = (DATA, FORWARD, BACKWARD)
_RECENT = 5  # iterations, over which a rank's figures are the median
_COLUMNS = ("iteration", "time ms", "work", "waiting", *_PARTS, "peak MiB")


def render(diagnosis: Diagnosis, width: int, height: int) -> list[str]:
    verdict = wrapped(findings_lines(diagnosis), width)[: max(3, height // 3)]
    figures = [] if diagnosis.case is None else phase_lines(diagnosis.case.series)
    lines = [*verdict, "", *wrapped([headline(diagnosis), *figures], width), ""]
    lines.append(f"{'rank':>6} {'host':<12}{''.join(f'{name:>10}' for name in _COLUMNS)}  now")
    room, count = max(1, height - len(lines)), len(diagnosis.run.records)
    shown = count if count <= room else room - 1
    lines += itertools.islice(_rows(diagnosis, by_rank=shown == count), shown)
    lines += [f"and {counted(count - shown, 'rank')} with less work"] * (shown < count)
    return [line[:width] for line in lines]


def _rows(diagnosis: Diagnosis, by_rank: bool) -> Iterator[str]:
    """If not all fit, the blamed come first, and then those that work longest."""
    case, figures = diagnosis.case, {}
    if case is not None and len(case.series):
        series, sample = case.series, case.sample
        unknown = np.full((1, len(series.ranks)), np.nan)
        work_ns, waiting_ns = (sample.time_ns - sample.waiting_ns, sample.waiting_ns) if len(sample) else (unknown,) * 2
        parts_ns = (series.part_ns(part) if part != DATA or series.loads_data else unknown for part in _PARTS)
        columns = series.time_ns, work_ns, waiting_ns, *parts_ns
        medians = np.array([np.median(column[-_RECENT:], axis=0) for column in columns]).T / 1e6
        figures = dict(zip(series.ranks, medians.tolist()))
    blamed = {rank for finding in diagnosis.findings[:1] for rank in finding.ranks}
    fates, blank = diagnosis.run.outcome.fates, [np.nan] * (3 + len(_PARTS))
    if not by_rank:
        fates = sorted(
            fates, key=lambda fate: (fate.rank not in blamed, -np.nan_to_num(figures.get(fate.rank, blank)[1]))
        )
    for fate in fates:
        record, last = fate.record, fate.record.summaries.last
        cells = ["-" if np.isnan(ms) else f"{ms:.1f}" for ms in figures.get(fate.rank, blank)]
        cells = [
            "-" if last is None else str(last.number),
            *cells,
            "-" if record.peak_bytes is None else f"{record.peak_bytes / 2**20:.0f}",
        ]
        rank = f"{'> ' * (fate.rank in blamed)}{fate.rank}"
        host = one_line(record.header.host)[:12]
        yield f"{rank:>6} {host:<12}{''.join(f'{cell:>10}' for cell in cells)}  {_now(fate)}"


def _now(fate: Fate) -> str:
    position = fate.position
    if fate.kind != ALIVE:
        return one_line(fate.kind.replace("_", " "))
    if position is None:
        return ""
    inside = " > ".join([*([] if position.part in (None, OTHER) else [str(position.part)]), *position.open[-2:]])
    return one_line(f"still for {time_text(position.idle_ns)} {inside}" if position.idle_ns > 2e9 else inside)
