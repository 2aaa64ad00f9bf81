"""Runs one case of the demo, and shows its report."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from rankprof.analysis.diagnosis import report_of
from rankprof.analysis.runs.folders import find_runs
from rankprof.analysis.wording import counted
from rankprof.commands import FAILED, BadInput, unwritable
from rankprof.commands.reading import save, show
from rankprof.demo.cases import CASES
from rankprof.demo.launch import writable_root
from rankprof.exporters import page
from rankprof.exporters.terminal.report import render
from rankprof.schema import latest_link
from rankprof.text import say

RECORDED = Path(__file__).with_name("recorded")  # its files are named CASE.rank-00000.jsonl
_LOG_LINES = 200


def show_case(name: str, output: Path | None) -> int:
    case, root = CASES[name], writable_root(output)
    from rankprof.local_job import accelerator

    kind = accelerator(case.ranks) if case.needs_accelerators else "the CPU"
    if kind is None:
        show(
            [
                f"This case needs {counted(case.ranks, 'accelerator')} (CUDA or Ascend), so it cannot run here.",
                "The report below is of a run that was recorded on a simulated device, and ships with rankprof.",
                f"In that run, {case.fault}.\n",
            ]
        )
        return _report(name, _copy_recorded(name, root))
    show([f"Running a job of {counted(case.ranks, 'rank')} on {kind}, in which {case.fault}.\n"])
    sys.stdout.flush()
    folder = run_case(name, root)
    return FAILED if folder is None else _report(name, folder)


def run_case(name: str, root: Path) -> Path | None:
    """Gives the run's folder. What the job prints is kept there, in `job.log`."""
    from rankprof.local_job import torchrun

    case, before = CASES[name], latest_link(root).resolve()
    hidden = {} if case.needs_accelerators else {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # The case starts its own profile, and must show its finding whatever rankprof has been set to do for other jobs.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("RANKPROF")}
    job = subprocess.run(
        [*torchrun(case.ranks), "-m", "rankprof.demo.faults", name, str(root.absolute())],
        env={"OMP_NUM_THREADS": "1", **variables, **hidden},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    folder = latest_link(root).resolve()
    if folder == before or (job.returncode and not case.fails):
        log = job.stdout.decode(errors="replace").splitlines()[-_LOG_LINES:]
        say(f"error: the demo's job ended with status {job.returncode}. Its last output was:", *log)
        return None
    (folder / "job.log").write_bytes(job.stdout)
    return root / folder.name


def _copy_recorded(name: str, root: Path) -> Path:
    folder, paths = root / f"simulated-{name}", list(RECORDED.glob(f"{name}.*"))
    if not paths:
        raise BadInput(f"the recorded run is missing from {RECORDED}; install rankprof again")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            (folder / path.name.partition(".")[2]).write_bytes(path.read_bytes())
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder


def _report(name: str, folder: Path) -> int:
    (run,) = find_runs([folder]).runs
    report = report_of(run, with_charts=True)
    show(render(report))
    sys.stdout.flush()
    save(folder / "report.html", [page.render(report).encode()], page.SIGNATURE)
    assert report.diagnosis is not None
    if all(each.kind != name for each in report.diagnosis.findings):
        say(f"error: the report has no {name} finding. Other load on this machine can hide it, so try again.")
        return FAILED
    return 0
