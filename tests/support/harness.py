"""Runs real jobs, and reads what they leave."""

import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from launcher import ForkedLauncher

from rankprof import local_job

ROOT = Path(__file__).resolve().parents[2]
JOBS = ROOT / "tests" / "jobs"
KIND = "npu" if hasattr(torch, "npu") else "cuda" if torch.cuda.is_available() else "cpu"
DEVICES = 0 if KIND == "cpu" else getattr(torch, KIND).device_count()
SIMULATED = "DEVSIM_LIBRARY" in os.environ
# `scripts/check-all` sets this. More tests then run, and the seeded ones try many more cases.
SLOW = "SLOW_TESTS" in os.environ
# Makes a job use the CPU and gloo, whatever this machine has.
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}

slow = pytest.mark.skipif(not SLOW, reason="slow; scripts/check-all runs it")
slow_but_on_cuda = pytest.mark.skipif(
    not SLOW and KIND != "cuda", reason="slow; scripts/check-all runs it on this device"
)
slow_on_ascend = pytest.mark.skipif(
    not SLOW and SIMULATED and KIND == "npu", reason="slow on this simulator; scripts/check-all runs it"
)
timing = pytest.mark.timing
needs_accelerator = pytest.mark.skipif(KIND == "cpu", reason="needs an accelerator, real or simulated")
needs_cuda = pytest.mark.skipif(KIND != "cuda", reason="needs CUDA, real or simulated")
needs_ascend = pytest.mark.skipif(KIND != "npu", reason="needs Ascend, real or simulated")
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="reads the simulator's counters")


class Job(NamedTuple):
    status: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def facts(self):
        """What each rank printed with `planted.tell`, by rank."""
        facts = {}
        for line in self.stdout.splitlines():
            if line.startswith("FACTS "):
                told = json.loads(line[6:])
                facts.setdefault(told.pop("rank"), {}).update(told)
        return dict(sorted(facts.items()))

    @property
    def said(self):
        """The first line of each of rankprof's messages."""
        return [line for line in self.stderr.splitlines() if line.startswith("rankprof: ")]


def _variables(env):
    # A recording that had stopped would pass many a check, and would cost nothing in a benchmark.
    environment = {**os.environ, "PYTHONPATH": str(JOBS), "_RANKPROF_RAISE": 1, **(env or {})}
    return {name: str(value) for name, value in environment.items() if value is not None}


def start(command, folder, env=None):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return subprocess.Popen(
        [str(part) for part in command],
        cwd=folder,
        env=_variables(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, folder, check=True, timeout=900 if SLOW else 240):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # torchrun passes it on to its workers
        try:
            stdout, stderr = process.communicate(timeout=40)
        finally:
            process.kill()
        pytest.fail(f"the job hung:\n{stdout}\n{stderr}")
    assert not check or process.returncode == 0, f"{stdout}\n{stderr}"
    return Job(process.returncode, stdout, stderr, Path(folder))


def _skip_without_enough_devices(command, env):
    ranks = re.search(r"--nproc-per-node[= ](\d+)", " ".join(map(str, command)))
    if ranks and KIND != "cpu" and int(ranks[1]) > DEVICES and not (env or {}).items() >= ON_CPU.items():
        pytest.skip(f"needs {ranks[1]} devices")


def run(command, folder=".", env=None, check=True):
    _skip_without_enough_devices(command, env)
    return finish(start(command, folder, env), folder, check)


def script(source, folder="."):
    """A job's path: a file in `tests/jobs`, any path, or source text, which is saved in `folder`."""
    if "\n" not in str(source):
        return JOBS / source
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, "job.py").resolve()
    path.write_text(textwrap.dedent(source))
    return path


def python(source, *arguments, folder=".", env=None, check=True):
    return run([sys.executable, script(source, folder), *arguments], folder, env, check)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun_command(ranks, *options, port=0):
    return [*local_job.torchrun(ranks, port), *options]


def torchrun(ranks, source, *arguments, folder=".", env=None, check=True, options=()):
    command = [*torchrun_command(ranks, *options), script(source, folder), *arguments]
    _skip_without_enough_devices(command, env)
    return finish(ForkedLauncher(command, folder, _variables(env)), folder, check)


def environment(name):
    """The bin folder of one of `scripts/environment`'s."""
    return Path(finish(start([ROOT / "scripts/environment", name], ROOT), ROOT, timeout=1800).stdout.strip())


def run_in(name, command, simulator=None, env=None):
    """Runs a command whose first word is a program in that environment."""
    folder = environment(name)
    prefix = [] if simulator is None else [ROOT / "tests/devsim/run", simulator]
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", **(env or {})}
    return finish(start([*prefix, folder / command[0], *command[1:]], ".", variables), ".", timeout=600)


def run_folder(root):
    """The folder of the one run under `root`."""
    (folder,) = {path.parent.resolve() for path in Path(root).glob("*/rank-*.jsonl")}
    return folder


def exported(root):
    """The texts of the one run's exports, by name."""
    paths = [path for path in run_folder(root).rglob("*") if path.suffix in (".csv", ".txt", ".json")]
    return {path.name: path.read_text() for path in paths if not path.parent.name.startswith(".")}


def csv_values(root, name):
    """The last column of an exported table."""
    return [float(line.rpartition(",")[2]) for line in exported(root)[name].splitlines()[1:]]


_tables = weakref.WeakKeyDictionary()  # by run, as a test may ask for one table a hundred times


def rows(run, table, **where):
    """A table's rows as dicts, less those that differ from `where`."""
    tables = _tables.setdefault(run, {})
    columns = tables[table] = tables.get(table) or run.table(table)
    every = (dict(zip(columns, values)) for values in zip(*columns.values()))
    return [row for row in every if all(row[name] == value for name, value in where.items())]


def traced_names(path):
    """A PyTorch that was built without Kineto writes a bare list of events."""
    trace = json.loads(path.read_text())
    return [event["name"] for event in (trace if isinstance(trace, list) else trace["traceEvents"])]


def median(run, table, column, **where):
    """After warm-up. A host that loses its core delays the device, so planted times are compared with medians."""
    values = [row[column] for row in rows(run, table, warmup=False, **where)]
    assert values and None not in values, (table, column, where, values)
    return statistics.median(values)


def unscaled(run, table, column, **where):
    """The median, for a scenario whose planted times the job makes three times as long on the CPU."""
    return median(run, table, column, **where) / (3 if KIND == "cpu" and column.endswith("_ms") else 1)


def planted(ms, kind=KIND):
    """A planted time, within what the device allows: a simulator keeps exact time, and a sleeping host does not."""
    if kind == "cpu":
        return pytest.approx(ms, rel=0.15, abs=5)
    return pytest.approx(ms, rel=0.02 if SIMULATED else 0.1, abs=0.3)


def same_peak(size_bytes, ddp_blocks):
    """DDP broadcasts a few small blocks in its second forward, and the backend's watchdog frees them at its next poll.

    Whether they are in the peak differs between two runs of a job, with rankprof or without.
    """
    return pytest.approx(size_bytes, abs=512 * ddp_blocks)
