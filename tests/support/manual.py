"""Finds the examples in the README and the manual, and runs them as a reader would.

A fenced block's language says what it is:

    console   commands after `$ `, each followed by its output. A line of `...` stands for any lines.
    sh        commands, whose output is not shown
    python    a program, which may use the names in `tests/jobs/manual_names.py`
    pycon     a doctest

A comment on the line before a block may hold these, with `; ` between them:

    figures vary    the numbers in the output need not match
    status N        the commands exit with this status
    while COMMAND   this job runs meanwhile
    reads PATH      the page needs this public data from `../shared`, under its last name
    saved as NAME   the block is a file, which later commands use
    part of PATH    the block is an excerpt of a file in the repository
    run by PATH     that test runs it
    diagram         it is no example
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(?:^<!-- ([^\n]*) -->\n)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_NUMBER = re.compile(r"[-+]?\d[\d,]*(?:\.\d+)?")
_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}


class Block(NamedTuple):
    notes: list
    language: str
    text: str
    span: tuple  # of the text, in the page

    def note(self, start):
        return next((each[len(start) :].strip() for each in self.notes if each.startswith(start)), None)

    @property
    def commands(self):
        """Each with the output that is shown, or None."""
        if self.language == "sh":
            return [(line, None) for line in self.text.splitlines() if line]
        return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", self.text, re.MULTILINE)

    @property
    def starts_jobs(self):
        starts = r"torchrun|RANKPROF=1|rankprof (demo|doctor|sweep(?!.*--dry-run))"
        commands = [*self.notes, *(command for command, _ in self.commands)]
        return self.note("run by") is None and (self.language == "python" or re.search(starts, "\n".join(commands)))


def blocks(page):
    found = _BLOCK.finditer(page.read_text())
    return [Block((each[1] or "").split("; "), each[2], each[3], each.span(3)) for each in found]


def public_data(page):
    return [ROOT.parent / "shared" / block.note("reads") for block in blocks(page) if block.note("reads")]


def prepare(page, folder):
    """The folder gets what a reader of the page has. Those are copies, since commands write beside them."""
    subprocess.run(["cp", "-r", ROOT / "examples", *public_data(page), folder], check=True)


def _shell(command, folder, **options):
    variables = {**os.environ, **_VARIABLES, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    variables.pop("COLUMNS", None)
    return subprocess.Popen(["bash", "-c", command], cwd=folder, env=variables, stdin=subprocess.DEVNULL, **options)


@contextlib.contextmanager
def _meanwhile(command, folder):
    latest = Path(folder, "rankprof-runs/latest")
    earlier = latest.resolve()
    job = _shell(f"exec env {command}", folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while latest.resolve() == earlier or (latest / "rank-00000.jsonl").read_text().count('"iteration"') < 30:
            assert job.poll() is None
            time.sleep(0.5)
        yield
    finally:
        job.send_signal(signal.SIGTERM)
        job.wait(60)


def run_commands(block, folder):
    """Returns each command with its shown output and its real one."""
    results = []
    with _meanwhile(block.note("while"), folder) if block.note("while") else contextlib.nullcontext():
        for command, shown in block.commands:
            process = _shell(command, folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            real = process.communicate(timeout=900)[0]
            assert process.returncode == int(block.note("status") or 0), f"{command}\n{real}"
            results.append((command, shown, "".join(f"{line.rstrip()}\n" for line in real.splitlines())))
    return results


def matches(shown, real, figures_vary):
    if figures_vary:  # a longer number may move a column or a line's end
        shown, real = (re.sub(r"\s+", " ", _NUMBER.sub("0", f"\n{each}")) for each in (shown, real))
    pieces = shown.split("... " if figures_vary else "...\n")
    return re.fullmatch(".*".join(map(re.escape, pieces)), real, re.DOTALL) is not None
