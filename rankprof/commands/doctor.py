from __future__ import annotations

import argparse
import importlib.util
import os
import subprocess

from rankprof.commands import FAILED, BadInput
from rankprof.doctor import private_names
from rankprof.settings import SWITCH

ABOUT = "check rankprof's figures against known workloads on this machine's devices, alone or under torchrun"
_RANKS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--names", action="store_true", help="only list the private names of other packages that rankprof relies on"
    )


def run(options: argparse.Namespace) -> int:
    if importlib.util.find_spec("torch") is None:
        raise BadInput("the doctor needs PyTorch; run it in the job's own environment")
    for name in [name for name in os.environ if name.startswith(SWITCH)]:
        del os.environ[name]  # they are for the user's job
    if options.names:
        print(private_names(every=True), end="")
        return 0
    from rankprof.doctor.run_checks import run_checks
    from rankprof.local_job import accelerator, torchrun

    if "RANK" in os.environ or (accelerator(1) is not None and accelerator(_RANKS) is None):
        return 0 if run_checks() else FAILED
    command, env = [*torchrun(_RANKS), "-m", "rankprof", "doctor"], {"OMP_NUM_THREADS": "1", **os.environ}
    job = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
    # The launcher's account of a failed rank would bury the table.
    print(job.stdout if "independent" in job.stdout else job.stdout + job.stderr, end="")
    return FAILED if job.returncode else 0
