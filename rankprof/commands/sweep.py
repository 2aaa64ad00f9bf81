from __future__ import annotations

import argparse
from pathlib import Path

from rankprof.commands import FAILED, BadInput, unwritable, user_path
from rankprof.text import say

ABOUT = "run a job over many configs, tabulate them, and name the fastest that fits"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=user_path, metavar="FILE", help="a TOML file with a command and a grid")
    parser.add_argument(
        "-o", "--output", type=user_path, metavar="DIR", help="(default: rankprof-sweep/ and the file's name)"
    )
    parser.add_argument("--memory-limit", metavar="SIZE", help="such as 60GiB, in place of the file's")
    parser.add_argument("--budget", type=int, metavar="N", help="run at most N configs, chosen by prediction")
    parser.add_argument("--retry", action="store_true", help="run the configs that failed before again")
    parser.add_argument("--dry-run", action="store_true", help="print each config's command, and run nothing")
    parser.add_argument("--html", type=user_path, metavar="FILE", help="also write a page that works offline")


def run(options: argparse.Namespace) -> int:
    import shlex

    from rankprof.analysis.wording import counted
    from rankprof.commands.reading import save, show
    from rankprof.exporters.terminal.sweep import render
    from rankprof.sweep.plan import limit_of, read_plan
    from rankprof.sweep.session import sweep
    from rankprof.text import one_line

    plan, folder = read_plan(options.file), options.output or Path("rankprof-sweep", options.file.stem)
    limit_bytes = limit_of(plan.grid, options.memory_limit)
    if options.budget is not None and options.budget < 1:
        raise BadInput(f"--budget must be a whole number from 1 up, not {options.budget}")
    if options.dry_run and options.html is not None:
        raise BadInput("--html needs results, and --dry-run runs nothing; rankprof predict --html needs no run")
    if options.dry_run:
        for layout, command, env in plan.configs:
            show([one_line(f"{layout.label}: {shlex.join([*map('='.join, env.items()), *command])}")])
        show(f"{label}: skipped, as {reason}" for label, reason in plan.grid.skipped.items())
        return 0
    if plan.grid.skipped:
        say(f"skipping {counted(len(plan.grid.skipped), 'impossible layout')}; --dry-run lists them")
    try:
        report = sweep(plan, folder, limit_bytes, options.retry, options.budget)
    except OSError as error:
        raise unwritable(folder, error) from None
    except KeyboardInterrupt:
        say("interrupted; the same command goes on from here")
        raise
    show([*render(report), one_line(f"Files: {folder}")])
    if options.html is not None:
        from rankprof.exporters import page

        save(options.html, [page.render_sweep(report, options.file.name).encode()], page.SIGNATURE)
    return 0 if report.fitting else FAILED
