from __future__ import annotations

import argparse
import json
import math

from rankprof.commands import FAILED, UNDECIDED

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
        parser.add_argument(name, metavar=name.upper(), help="a run's folder, or a folder of runs for its latest")
    about = "by how much time or memory may grow (default: 3)"
    parser.add_argument("--threshold", type=_percent, default=3.0, metavar="PERCENT", help=about)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--markdown", action="store_true", help="print Markdown in place of text")
    forms.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.comparing.comparison import NO_REGRESSION, REGRESSION, compare
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import open_run, show
    from rankprof.exporters.files.report_json import comparison_object
    from rankprof.exporters.terminal.comparison import markdown, text

    with long_work() as mapper:
        base, new = (open_run([path], mapper) for path in (options.base, options.new))
        comparison = compare(base, new, options.threshold / 100, mapper)
    if options.json:
        show([json.dumps(comparison_object(comparison), indent=2)])
    else:
        show((markdown if options.markdown else text)(comparison))
    return {REGRESSION: FAILED, NO_REGRESSION: 0}.get(comparison.outcome, UNDECIDED)
