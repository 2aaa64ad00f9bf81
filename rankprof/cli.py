"""The `rankprof` command. `docs/commands.md` gives its exit statuses."""

from __future__ import annotations

import argparse
import os
import sys

from rankprof.commands import (
    BAD_INPUT,
    BadInput,
    capture,
    compare,
    demo,
    doctor,
    export,
    goodput,
    list_runs,
    predict,
    report,
    schema,
    sweep,
    timeline,
    top,
)
from rankprof.text import say
from rankprof.version import VERSION

# Each has ABOUT, `add_arguments(parser)` and `run(options)`, and imports what is heavy only when it runs.
COMMANDS = {
    "demo": demo,
    "report": report,
    "goodput": goodput,
    "list": list_runs,
    "top": top,
    "capture": capture,
    "timeline": timeline,
    "export": export,
    "compare": compare,
    "sweep": sweep,
    "predict": predict,
    "doctor": doctor,
    "schema": schema,
}


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
    except BadInput as error:
        say(f"error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rankprof", description="A profiler for distributed PyTorch training.")
    parser.add_argument("--version", action="version", version=f"rankprof {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        own = commands.add_parser(name, help=command.ABOUT, description=command.ABOUT)
        command.add_arguments(own)
        own.set_defaults(command=command.run)
    return parser
