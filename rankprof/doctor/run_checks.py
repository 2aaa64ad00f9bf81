"""Runs the checks on every rank, and prints one table that can be pasted into a bug report."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Callable

import torch
import torch.distributed as dist

from rankprof.analysis.wording import counted
from rankprof.doctor import private_names
from rankprof.doctor.bench import Bench
from rankprof.doctor.checks import CHECKS, Check
from rankprof.exporters.terminal.console import lines_of, table
from rankprof.version import VERSION

# A busy host spoils a measurement now and then. A wrong timer spoils them all.
_ATTEMPTS = 3
_VARIABLES = (
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "ASCEND_LAUNCH_BLOCKING", "TASK_QUEUE_ENABLE"),
    *("TORCH_NCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF"),
)


def run_checks() -> bool:
    """Returns whether all passed, on every rank."""
    bench = Bench()
    results = [pair for check in CHECKS for pair in _worst_of_ranks(bench, check)]
    passed = all(check.error <= 1 for _, check in results)
    if bench.rank == 0:
        print(
            "\n".join([*_setting(bench), "", *_table(results), "", private_names(), *_closing(bench, passed)]),
            flush=True,
        )
    bench.from_all(None)
    if dist.is_initialized():
        dist.destroy_process_group()
    return passed


def _worst_of_ranks(bench: Bench, check: Callable[[Bench, int], Iterator[Check]]) -> list[tuple[int, Check]]:
    best: dict[str, tuple[int, Check]] = {}
    for attempt in range(1, _ATTEMPTS + 1):
        for alike in zip(*bench.from_all(list(check(bench, attempt)))):
            rank, worst = max(enumerate(map(Check._make, alike)), key=lambda pair: pair[1].error)
            if worst.name not in best or worst.error < best[worst.name][1].error:
                best[worst.name] = rank, worst
        if all(each.error <= 1 for _, each in best.values()):
            break
    return list(best.values())


def _setting(bench: Bench) -> Iterator[str]:
    npu = getattr(sys.modules.get("torch_npu"), "__version__", None)
    versions = f"rankprof {VERSION}, Python {platform.python_version()}, torch {torch.__version__}"
    yield versions + ("" if npu is None else f", torch-npu {npu}")
    backend = f", {dist.get_backend()}" if dist.is_initialized() else ""
    yield f"{counted(bench.ranks, 'rank')} on {'simulated ' * bench.simulated}{bench.hardware}{backend}"
    yield "variables: " + (
        " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ) or "none"
    )


def _table(results: list[tuple[int, Check]]) -> list[str]:
    rows = [["check", "rankprof", "independent", "allowed", "worst rank", "result"]]
    for rank, check in results:
        figures = (
            "none" if value is None else f"{value:.2f} {check.unit}" for value in (check.ours, check.independent)
        )
        allowed = f"{'+' if check.only_above else '+/-'}{check.allowed:.2f}"
        rows.append([check.name, *figures, allowed, str(rank), "pass" if check.error <= 1 else "FAIL"])
    return lines_of([table(rows[0], rows[1:], left=(0, 5))])


def _closing(bench: Bench, passed: bool) -> Iterator[str]:
    probe = [sys.executable, "-c", "import sys; sys.exit('rankprof.startup' not in sys.modules)"]
    if subprocess.run(probe, env={**os.environ, "RANKPROF": "1"}, check=False).returncode == 0:
        yield "Start-up through RANKPROF=1 is installed."
    else:
        yield "Start-up through RANKPROF=1 is NOT installed: pip install rankprof's folder in this environment."
    if bench.ranks == 1:
        yield "Rings were not checked, as that takes two ranks."
    yield "All checks passed." if passed else "Some checks FAILED."
