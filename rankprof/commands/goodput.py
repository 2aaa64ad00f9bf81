from __future__ import annotations

import argparse
import json

from rankprof.commands import BadInput, user_path

ABOUT = "say where the wall time of all a job's attempts went"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR", help="a folder of runs, or the job's last run")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", type=user_path, metavar="FILE", help="also write a page that works offline")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.jobs.goodput import goodput_in
    from rankprof.analysis.readers.decoder import RecordError
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import save, show
    from rankprof.exporters.files.report_json import goodput_object
    from rankprof.exporters.terminal.jobs import render_goodput

    try:
        with long_work() as mapper:
            goodput = goodput_in(options.folder, mapper)
    except RecordError as error:
        raise BadInput(str(error)) from None
    if options.html is not None:
        from rankprof.exporters import page

        save(options.html, [page.render_goodput(goodput).encode()], page.SIGNATURE)
    show([json.dumps(goodput_object(goodput), indent=2)] if options.json else render_goodput(goodput))
    return 0
