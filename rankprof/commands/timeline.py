from __future__ import annotations

import argparse
import itertools
from typing import TYPE_CHECKING

from rankprof.commands import RUN_HELP, BadInput, chosen_ranks, numbers_in, user_path
from rankprof.text import say

if TYPE_CHECKING:
    from rankprof.analysis.readers.record import Record
    from rankprof.analysis.timeline import Placed

ABOUT = "write all ranks on one aligned timeline, for ui.perfetto.dev"
_MOST_ROWS, _MOST_KERNELS = 500_000, 1_000_000
# Up to this many, ranks that are not shown still help to align those that are.
_MOST_HELPING = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument(
        "-o",
        "--output",
        type=user_path,
        metavar="FILE",
        default="rankprof-timeline.json",
        help="(default: %(default)s)",
    )
    parser.add_argument("--ranks", type=numbers_in, metavar="LIST", help="such as 0,2,8-15 (default: all)")
    parser.add_argument(
        "--iterations", type=numbers_in, metavar="LIST", help="such as 10-12 (default: the last that fit)"
    )


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.timeline import timeline_of
    from rankprof.analysis.traces.captures import slices_of
    from rankprof.analysis.wording import ranks
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import open_job, save
    from rankprof.exporters.files import perfetto

    with long_work() as mapper:
        job, *other_roles = open_job(options.runs, mapper)
        chosen = set(range(job.world_size) if options.ranks is None else chosen_ranks(options.ranks, job.world_size))
        records = [record for record in job.records if record.rank in chosen or len(job.records) <= _MOST_HELPING]
        timeline = timeline_of(records, _wanted(records, options.iterations)) if records else None
        shown = [] if timeline is None else [each for each in timeline.iterations if each.rank in chosen]
        if timeline is None or not shown:
            raise BadInput(f"run {job.id} has no record of those iterations on those ranks")
        beside = [(_beside(each.records, records[0], shown), _titles(each.records)) for each in other_roles]
        problems: list[str] = []
        kernels = list(
            itertools.islice((each for record in records for each in slices_of(record, shown, problems)), _MOST_KERNELS)
        )
        if len(kernels) == _MOST_KERNELS:
            problems.append(f"only {_MOST_KERNELS:,} captured kernels are shown; choose with --ranks or --iterations")
        runs = [perfetto.RunTimeline(shown, _titles(records), kernels)]
        runs += (perfetto.RunTimeline(*each) for each in beside if each[0])
        save(options.output, perfetto.render(runs), perfetto.SIGNATURE)
    for problem in problems:
        say(problem)
    if not any(each.detail for each in shown):
        say("none of these iterations has detail, so only their times and memory are shown")
    if loose := chosen.intersection(timeline.by_wall_clock):
        say(f"{ranks(loose)}: placed by their hosts' clocks, as no transfer ties them to rank {records[0].rank}")
    return 0


def _titles(records: list[Record]) -> dict[int, str]:
    roles = {each.rank: f"of {role} " if (role := each.fact("role", str)) else "" for each in records}
    return {each.rank: f"{roles[each.rank]}({each.header.host})" for each in records}


def _beside(records: list[Record], first: Record, shown: list[Placed]) -> list[Placed]:
    """Another role's iterations, from just before those that are shown until just after, on the same clock."""
    from rankprof.analysis.timeline import clock_shift_ns, timeline_of

    shift_ns, margin_ns = clock_shift_ns(records[0], first), 2 * max(each.iteration.host_ns for each in shown)
    first_ns, last_ns = (pick(each.start_ns for each in shown) - shift_ns for pick in (min, max))
    wanted = {}
    for phase, table in records[0].phases.items():
        at_ns = table["at_us"] * 1000
        inside = (at_ns + table["host_ns"] >= first_ns - margin_ns) & (at_ns <= last_ns + margin_ns)
        wanted[phase] = set(table.numbers[inside][-_MOST_ROWS // len(records) :].tolist())
    return [each._replace(start_ns=each.start_ns + shift_ns) for each in timeline_of(records, wanted).iterations]


def _wanted(records: list[Record], ranges: list[range] | None) -> dict[str, set[int]]:
    wanted: dict[str, set[int]] = {}
    for record in records:
        for phase, table in record.phases.items():
            wanted.setdefault(phase, set()).update(table.numbers.tolist())
    if ranges is not None:
        return {phase: {n for n in numbers if any(n in each for each in ranges)} for phase, numbers in wanted.items()}
    for phase, numbers in wanted.items():
        detailed = set(records[0].detailed.get(phase, ()))
        last = next(records[0].details(phase, sorted(detailed)[-1:]), None)
        left, rows, kept = _MOST_ROWS // len(records), 0 if last is None else len(last[1].rows), set[int]()
        for number in sorted(numbers, reverse=True):
            left -= 2 + rows * (number in detailed)
            if left < 0 and (kept & detailed or not detailed):
                say(f"{phase}: shown from iteration {number + 1}; --iterations chooses others")
                break
            kept.add(number)
        wanted[phase] = kept
    return wanted
