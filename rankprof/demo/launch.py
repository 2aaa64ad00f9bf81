"""Starts the demo's ranks, and shows what they recorded."""

from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess
from pathlib import Path

from rankprof.analysis.figures.engine import figures_of
from rankprof.analysis.runs.folders import find_runs
from rankprof.commands import FAILED, BadInput, report, unwritable
from rankprof.exporters.terminal.console import lines_of, ms, table
from rankprof.schema import latest_link
from rankprof.settings import Settings, switch, with_variables
from rankprof.text import say

RANKS = 4


def writable_root(output: Path | None) -> Path:
    """Checks that a job can run, and gives the folder of its runs."""
    if importlib.util.find_spec("torch") is None:
        raise BadInput("the demo needs PyTorch; install it with: pip install torch")
    if switch() is False:
        raise BadInput("RANKPROF=0 turns profiling off, so the demo would show nothing; unset it")
    root = Path(output or with_variables(Settings()).dir)
    from rankprof.hooks.record.run_folder import check_writable

    try:
        check_writable(root)
    except OSError as error:
        raise unwritable(root, error) from None
    return root


def launch(output: Path | None) -> int:
    root = writable_root(output)
    from rankprof.local_job import torchrun

    command = [*torchrun(RANKS), "-m", "rankprof.demo.train"]
    environment = {"OMP_NUM_THREADS": "1", **os.environ, "RANKPROF_DIR": str(root)}
    if status := subprocess.run(command, env=environment, check=False).returncode:
        say(f"error: the demo's job ended with status {status}")
        return FAILED
    for run in find_runs([root]).runs:
        for profile in figures_of(run).rings[:1]:
            print("\nThe forward ring's steps, in ms. It is causal, so early ranks compute less and wait more.")
            forward = (mean for mean in profile.means if mean.direction == "fwd")
            rows = (
                [str(mean.rank), str(step), *map(ms, times)]
                for mean in forward
                for step, times in enumerate(mean.steps)
            )
            print("\n".join(lines_of([table(["rank", "step", "comm", "compute", "wait", "total"], rows, left=())])))
    print()
    parser = argparse.ArgumentParser()
    report.add_arguments(parser)
    return report.run(parser.parse_args([str(root), "--html", str(latest_link(root) / "report.html")]))
