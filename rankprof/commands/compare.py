from __future__ import annotations

import argparse
import json
import math
from typing import TYPE_CHECKING

from rankprof.commands import FAILED, UNDECIDED, BadInput

if TYPE_CHECKING:
    from rankprof.analysis.traces.sources import Sources

ABOUT = "say what changed from one run to another, and fail on a regression"


def _percent(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 up, such as 3 or 2.5%")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("base", "new"):
        parser.add_argument(
            name, metavar=name.upper(), help="a run's folder, a folder of runs for its latest, or traces"
        )
    about = "by how much time or memory may grow (default: 3)"
    parser.add_argument("--threshold", type=_percent, default=3.0, metavar="PERCENT", help=about)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--markdown", action="store_true", help="print Markdown in place of text")
    forms.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.comparing.comparison import NO_REGRESSION, REGRESSION
    from rankprof.analysis.traces.sources import find_sources

    sides = [find_sources([path]) for path in (options.base, options.new)]
    outcome = _of_runs(options) if all(each.others for each in sides) else _of_traces(options, sides)
    return {REGRESSION: FAILED, NO_REGRESSION: 0}.get(outcome, UNDECIDED)


def _of_runs(options: argparse.Namespace) -> str:
    from rankprof.analysis.comparing.comparison import compare
    from rankprof.analysis.traces.differences import compare_kernels
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import open_run, show
    from rankprof.commands.traces import captured
    from rankprof.exporters.files.report_json import comparison_object
    from rankprof.exporters.terminal.comparison import markdown, text

    with long_work() as mapper:
        base, new = runs = [open_run([path], mapper) for path in (options.base, options.new)]
        comparison = compare(base, new, options.threshold / 100, mapper)
        if all(any(record.captures for record in each.records) for each in runs):
            before, after = (captured(each, mapper).kernels.ranks for each in runs)
            comparison = comparison._replace(kernels=compare_kernels(before, after, comparison.threshold))
    if options.json:
        show([json.dumps(comparison_object(comparison), indent=2)])
    else:
        show((markdown if options.markdown else text)(comparison))
    return comparison.outcome


def _of_traces(options: argparse.Namespace, sides: list[Sources]) -> str:
    """One side may be a run, which stands for its captures."""
    from rankprof.analysis.comparing.comparison import trace_verdict
    from rankprof.analysis.traces.differences import compare_kernels
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import open_run, show
    from rankprof.commands.traces import captured, kernels_in
    from rankprof.exporters.files.report_json import trace_comparison_object
    from rankprof.exporters.terminal.comparison import traces_markdown, traces_text

    with long_work() as mapper:
        base, new = (
            captured(open_run(each.others, mapper), mapper).kernels.ranks if each.others else kernels_in(each, mapper)
            for each in sides
        )
    if (kernels := compare_kernels(base, new, options.threshold / 100)) is None:
        is_base = not base or (bool(new) and not all(each.time for each in base))
        bare = options.base if is_base else options.new
        raise BadInput(f"{bare} has no capture or no kernels, so it cannot be compared with the other's trace")
    verdict = trace_verdict(kernels, options.threshold / 100)
    if options.json:
        show([json.dumps(trace_comparison_object(verdict, kernels), indent=2)])
    else:
        show((traces_markdown if options.markdown else traces_text)(verdict, kernels))
    return verdict.outcome
