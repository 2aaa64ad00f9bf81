"""Runs the cases of `jobs/faults.py`, and says whether a report names what was planted."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from rankprof.local_job import torchrun

ROOT = Path(__file__).resolve().parents[2]
RANKS = 4
FAILURES = {"hang": "hang", "kill": "crash", "oom": "out_of_memory"}


def command(cases):
    return [*torchrun(RANKS), str(ROOT / "tests/jobs/faults.py"), json.dumps(cases)]


def _receiver(case):
    return (case.get("rank", 0) + case.get("direction", 1)) % RANKS


def slow_link(case):
    """The variables that slow a simulator's link."""
    speed = 4 / (8 * (1 + 1.5 * case["size"]))
    ends = {"DEVSIM_SLOW_FROM": case["rank"], "DEVSIM_SLOW_TO": _receiver(case)}
    return {name: str(value) for name, value in {**ends, "DEVSIM_SLOW_GB_PER_S": speed}.items()}


def expected(case):
    """What the first finding must hold."""
    fault, rank = case["fault"], case.get("rank", 0)
    if fault == "stage":
        return {"kind": "slow_stage", "stage": rank}
    kind, ranks = {
        **{part: ("slow_rank", [rank]) for part in ("forward", "backward", "host")},
        **{failure: (kind, [rank]) for failure, kind in FAILURES.items()},
        "data": ("data_loading", [rank]),
        "uneven": ("uneven_work", []),
        "link": ("slow_link", [rank, _receiver(case)]),
        "causal": ("ring_imbalance", []),
        "gc": ("spike", []),
        "leak": ("memory_growth", [rank]),
    }[fault]
    return {"kind": kind, "ranks": ranks, **({"cause": "gc"} if fault == "gc" else {})}


def first_finding(report, case):
    """As much of it as `expected` gives."""
    return {key: report["findings"][0].get(key) for key in expected(case)} if report["findings"] else None


def kinds_found(report):
    """A healthy run has none."""
    return [finding["kind"] for finding in report["findings"]]


def report(folder):
    from rankprof.analysis.diagnosis import report_of
    from rankprof.analysis.runs.folders import find_runs
    from rankprof.exporters.files.report_json import report_object

    runs = find_runs([folder]).runs
    return report_object(report_of(runs[0])) if runs else None


def await_status(folder, status, process, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while (latest := report(folder)) is None or latest["status"] != status:
        assert time.monotonic() < deadline and process.poll() is None, latest
        time.sleep(0.5)
    return latest


def rank_ids(folder):
    """The process ids of a job that we started."""
    headers = (
        json.loads(path.read_text().partition("\n")[0])
        for path in sorted(Path(folder, "rankprof-latest").glob("*.jsonl"))
    )
    return [header["pid"] for header in headers]


@contextlib.contextmanager
def running(arguments, folder, env, cwd=None):
    """A job that is ended on the way out, a stopped rank too. Its runs are in `folder`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    variables = {**os.environ, "RANKPROF": "1", "RANKPROF_DIR": str(folder), **env}
    with Path(folder, "log").open("w") as log:
        process = subprocess.Popen(arguments, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        if process.poll() is None:
            ids = rank_ids(folder)
            process.terminate()
            for pid in ids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
        process.wait(60)
