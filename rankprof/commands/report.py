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
    from rankprof.analysis.charts import charts_of
    from rankprof.analysis.diagnosis import diagnose
    from rankprof.commands.reading import long_work, open_run, save, show
    from rankprof.exporters import page, report_json, report_text

    with long_work() as progress:
        diagnosis = diagnose(open_run(options.runs, progress), progress)
        if options.html is not None:
            save(options.html, [page.render(diagnosis, charts_of(diagnosis, progress)).encode()], page.SIGNATURE)
    show(
        [json.dumps(report_json.report_object(diagnosis), indent=2)] if options.json else report_text.render(diagnosis)
    )
    return 0
