"""How long `rankprof report` takes on large runs, and in how much memory. The runs go through the real writer.

    $(scripts/environment cpu)/python scripts/bench_analysis.py

It takes about five minutes and 5 GB of disk. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

SHAPES = (1024, 1000), (10_240, 1000), (1024, 10_000)
SLOW_RANK, MOST_LINES = 517, 40


def generate(folder: Path, shape: tuple[int, int]) -> Path:
    from synthetic import write_ddp

    def extra(rank: int, number: int) -> dict[str, float] | None:
        return {"backward": 30} if rank == SLOW_RANK else None

    options = {
        "header": lambda rank: {"host": f"node{rank // 8}"},
        "like": lambda rank: rank if rank == SLOW_RANK else rank % 31,
    }
    path: Path = write_ddp(folder, *shape, extra, sampled=True, **options)
    return path


def measure(run: Path) -> tuple[float, float]:
    """Seconds, and GB at the peak."""
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "rankprof", "report", run], stdout=subprocess.PIPE, text=True
    ) as report:
        assert report.stdout is not None
        lines = report.stdout.readlines()
        _, status, usage = os.wait4(report.pid, 0)
    if status or not lines[0].startswith(f"Rank {SLOW_RANK} is slow in backward") or len(lines) > MOST_LINES:
        raise RuntimeError("".join(lines))
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        with ProcessPoolExecutor() as pool:
            runs = list(pool.map(generate, (Path(scratch, str(number)) for number in range(len(SHAPES))), SHAPES))
        results = list(map(measure, runs))
    for (ranks, iterations), (seconds, size_gb) in zip(SHAPES, results):
        print(f"{ranks:,} by {iterations:,}: {seconds:.1f} s ({seconds / results[0][0]:.1f} times), {size_gb:.2f} GB")
    (first_s, first_gb), *larger = results
    return int(
        first_s > 15 or first_gb > 1 or any(seconds > 12 * first_s or size_gb > 4 for seconds, size_gb in larger)
    )


if __name__ == "__main__":
    sys.exit(main())
