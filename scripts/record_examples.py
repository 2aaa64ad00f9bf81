"""Records the runs in `examples/runs`, which the manual shows, on simulated CUDA devices.

    PATH=$(scripts/environment frameworks-cuda):$PATH tests/devsim/run cuda python scripts/record_examples.py [NAME...]

Record `restarts`, which is a job on the CPU, by itself and with no simulator. All need the machine to themselves.
Afterwards, `scripts/update_manual.py` puts the new reports into the manual.
"""

from __future__ import annotations

import shutil
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import campaign
from harness import JOBS, ON_CPU, ROOT, python, torchrun

RUNS = ROOT / "examples" / "runs"
FAULTS: dict[str, dict[str, Any]] = {
    "healthy": {},
    "slow-rank": {"fault": "backward", "rank": 2},
    "idle-device": {"fault": "reads_back", "iterations": 20},
    "causal-ring": {"fault": "causal", "layout": "ring", "iterations": 8},
    "hang": {"fault": "hang", "rank": 1, "since": 6},
}
# A record names its host and its source files. The examples get those of an imaginary machine.
PLACES = {JOBS: "/srv/job", ROOT: "/opt/venv/site-packages", sys.prefix: "/opt/venv", sys.base_prefix: "/opt/python"}


def record(name: str, folder: Path) -> None:
    if name == "restarts":
        variables = {**ON_CPU, "RANKPROF": 1, "RANKPROF_DIR": folder}
        torchrun(2, "restarts.py", folder=folder.parent, env=variables, options=("--max-restarts", "2"))
    elif name == "out-of-memory":
        variables = {"RANKPROF": 1, "RANKPROF_DIR": folder, "DEVSIM_MEMORY_MIB": 2048, "DEVSIM_TFLOPS": 20}
        python("frameworks/hugging_face_layouts.py", 16, 0, folder=folder.parent, env=variables, check=False)
    elif name == "generation":
        torchrun(2, "serving.py", "slow", folder=folder.parent, env={"RANKPROF_DIR": folder})
    else:
        with campaign.running(campaign.command([{"name": name, **FAULTS[name]}]), folder, {}) as job:
            if name == "hang":
                campaign.await_status(folder, "hung", job)
            else:
                job.wait(180)


def keep(name: str, folder: Path) -> None:
    shutil.rmtree(RUNS / name, ignore_errors=True)
    runs = [path for path in folder.iterdir() if path.is_dir() and not path.is_symlink()]
    for path in (path for run in runs for path in run.glob("rank-*") if path.stat().st_size):
        text = path.read_text().replace(f'"{socket.gethostname()}"', '"node0"')
        for place, neutral in {folder: "rankprof-runs", **PLACES}.items():
            text = text.replace(str(place), neutral)
        kept = RUNS / name / (path.relative_to(folder) if len(runs) > 1 else path.name)
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(text)


if __name__ == "__main__":
    for each in sys.argv[1:] or (*FAULTS, "out-of-memory", "generation"):
        with tempfile.TemporaryDirectory() as scratch:
            record(each, Path(scratch, "runs"))
            keep(each, Path(scratch, "runs"))
