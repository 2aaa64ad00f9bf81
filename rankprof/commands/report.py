from __future__ import annotations

import argparse
import json

from rankprof.commands import RUN_HELP, user_path

ABOUT = "say what is wrong with a run, where, what it costs and what to try"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", type=user_path, metavar="FILE", help="also write a page that works offline")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.diagnosis import report_of
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import open_run, save, show
    from rankprof.exporters.files.report_json import report_object
    from rankprof.exporters.terminal.report import render

    with long_work() as mapper:
        report = report_of(open_run(options.runs, mapper), mapper, with_charts=options.html is not None)
    if options.html is not None:
        from rankprof.exporters import page

        save(options.html, [page.render(report).encode()], page.SIGNATURE)
    show([json.dumps(report_object(report), indent=2)] if options.json else render(report))
    return 0
