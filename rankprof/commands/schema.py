from __future__ import annotations

import argparse
import json

ABOUT = "print the JSON Schema of a command's --json output"
NAMES = ("report", "compare", "predict", "goodput", "list")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=NAMES, metavar="NAME", help=f"the command: {', '.join(NAMES)}")


def run(options: argparse.Namespace) -> int:
    from rankprof.exporters.files.json_schema import schema_of

    print(json.dumps(schema_of(options.name), indent=2))
    return 0
