from __future__ import annotations

import argparse
import json

from rankprof.commands import BadInput, user_path
from rankprof.settings import DEFAULT_DIR
from rankprof.text import say

ABOUT = "list the runs in a folder, with their status"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=user_path, nargs="?", default=DEFAULT_DIR, metavar="DIR", help="(default: %(default)s)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.jobs.listing import entry_of, listed_in
    from rankprof.analysis.readers.decoder import RecordError
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import show
    from rankprof.exporters.files.report_json import list_object
    from rankprof.exporters.terminal.jobs import render_list

    errors: list[str] = []
    try:
        with long_work() as mapper:
            entries = [entry_of(each.open(mapper)) for each in listed_in(options.folder, errors)]
    except RecordError as error:
        raise BadInput(str(error)) from None
    if not entries:
        raise BadInput(errors[0] if errors else f"{options.folder} holds no folder of rankprof records")
    for problem in errors:
        say(f"warning: {problem}")
    show([json.dumps(list_object(entries), indent=2)] if options.json else render_list(entries))
    return 0
