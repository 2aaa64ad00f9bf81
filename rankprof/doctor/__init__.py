"""`rankprof doctor`: checks our figures against independent measurements, on this machine's own devices."""

from __future__ import annotations

import subprocess
import sys

_IMPORT_LIMIT_S = 180


def private_names(every: bool = False) -> str:
    """The state of the table of private names, as a new process finds it."""
    command = [sys.executable, "-m", "rankprof.doctor.names", *["--every"] * every]
    try:
        job = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_LIMIT_S)
    except subprocess.TimeoutExpired:
        return f"The private names were not checked, as importing the frameworks took over {_IMPORT_LIMIT_S} s.\n"
    return f"The private names could not be checked:\n{job.stderr[-1000:]}" if job.returncode else job.stdout
