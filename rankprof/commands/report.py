from __future__ import annotations

import argparse
import json

from rankprof.commands import RUN_HELP

ABOUT = "say what is wrong with a run, where, what it costs and what to try"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.diagnosis import diagnose
    from rankprof.commands.reading import long_work, open_run, show
    from rankprof.exporters import report_json, report_text

    with long_work() as progress:
        diagnosis = diagnose(open_run(options.runs, progress), progress)
    show(
        [json.dumps(report_json.report_object(diagnosis), indent=2)] if options.json else report_text.render(diagnosis)
    )
    return 0
