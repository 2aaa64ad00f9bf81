"""What rankprof costs inside a job on the CPU, beside its peers in the same run. Cost is process CPU time.

    $(scripts/environment peers)/python scripts/bench_cost.py [calls] [memory] [exit]

It takes about ten minutes, and needs the machine to itself. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from rankprof.local_job import torchrun

JOBS = Path(__file__).resolve().parents[1] / "tests" / "jobs"

Result = tuple[str, float, float]  # what, the figure, and its limit


def output_of(*command: object, then: Callable[[Path], None] = lambda folder: None) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(JOBS), "_RANKPROF_RAISE": "1"}
        done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        then(Path(folder))
    return [
        json.loads(line.removeprefix("FACTS ")) for line in done.stdout.splitlines() if line.startswith(("{", "FACTS"))
    ]


def calls() -> Iterator[Result]:
    """In floors. The quick ones take turns, and each gives its median."""
    costs = collections.defaultdict(list)
    for tool in (*("none", "off", "torch", "sampled", "detailed") * 5, "probing", "traceml"):
        costs[tool].append(output_of(sys.executable, JOBS / "peer_cost.py", tool)[-1])
    span, iteration, floor_us = (
        {tool: statistics.median(each[key] for each in own) for tool, own in costs.items()}
        for key in ("span", "iteration", "floor_us")
    )
    for tool in costs:
        print(f"  {tool:9} span {span[tool]:7.2f}   iteration {iteration[tool]:7.2f}   floor {floor_us[tool]:.2f} us")
    cheapest = min(span[peer] for peer in ("torch", "traceml", "probing"))
    yield "a span while off, over the floor", span["off"] / span["none"], 2
    yield "a span with the defaults, over the cheapest peer's", span["sampled"] / cheapest, 0.2
    yield "a span that is written, over the cheapest peer's", span["detailed"] / cheapest, 0.2
    cheapest = min(iteration[peer] for peer in ("traceml", "probing"))
    yield "an empty iteration, over the cheapest peer's", iteration["sampled"] / cheapest, 0.5


def memory() -> Iterator[Result]:
    (facts,) = output_of(sys.executable, JOBS / "cost.py", "million")
    print(f"  resident MiB {facts['resident_mib']}, live events {facts['events']}, exit {facts['exit_s']:.2f} s")
    yield (
        "resident memory after 1,000,000 iterations, over that after 100,000",
        facts["resident_mib"][1] / facts["resident_mib"][0],
        1.01,
    )
    if facts["events"][0]:
        yield "live events, likewise", facts["events"][1] / facts["events"][0], 1
    else:
        print("  live events are not checked; for that, run this part under tests/devsim/run cuda")
    yield "the end of that profile, seconds", facts["exit_s"], 2


def exit_delay() -> Iterator[Result]:
    """From a job's last iteration until torchrun has gone, with rankprof and without. Every pair counts."""
    delays_s = []
    for _ in range(3):
        taken_s = []
        for switch in ("0", "1"):
            facts = output_of(
                "env", f"RANKPROF={switch}", *torchrun(2), JOBS / "long_job.py", then=_check_files(switch)
            )
            taken_s.append(time.time() - max(each["ended_at"] for each in facts))
        delays_s.append(taken_s[1] - taken_s[0])
    print("  later by, s:", *(f"{each:.2f}" for each in delays_s))
    yield "the exit of a job of 100,000 iterations is later by, seconds", max(delays_s), 5


def _check_files(switch: str) -> Callable[[Path], None]:
    def check(folder: Path) -> None:
        run = folder / "rankprof-runs" / "latest"
        if switch == "1":
            assert (run / "timings_pp1_world2_summary.txt").read_text().count("  iter_") == 100_000 - 2
            assert len([*run.glob("*.csv"), *run.glob("ring_attention_profile.*")]) == 4

    return check


def main() -> int:
    parts, missed = {"calls": calls, "memory": memory, "exit": exit_delay}, False
    for name in sys.argv[1:] or parts:
        for what, figure, limit in parts[name]():
            missed |= figure > limit
            print(f"{what}: {figure:.3f} ({'MISSES' if figure > limit else 'within'} {limit:g})", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
