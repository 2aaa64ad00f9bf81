"""How long `rankprof report` and `export` take on large runs, and in how much memory.

    $(scripts/environment cpu)/python scripts/bench_analysis.py [--keep DIR] [NAME ...]

The runs go through the real writer, which takes about ten minutes and 5 GB of disk. Memory is the highest sum of the
command's processes' proportional set sizes. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

SLOW_RANK, MOST_LINES, REPEATS = 5, 40, 3


class Shape(NamedTuple):
    ranks: int
    iterations: int
    exchanges: int  # further all-reduces in an iteration, of two rows each. Ten timed iterations then have detail
    commands: tuple[str, ...]
    most_s: float
    most_gb: float


SHAPES = {
    "wide": Shape(1024, 1000, 0, ("report",), 5, 1),
    "detailed": Shape(1024, 1000, 1000, ("report",), 30, 2),
    "long": Shape(8, 1_000_000, 0, ("report", "export"), 30, 2),
    "widest": Shape(10_240, 1000, 0, ("report",), 60, 4),
}


def generate(folder: Path, shape: Shape) -> None:
    from synthetic import write_ddp

    def extra(rank: int, number: int) -> dict[str, float] | None:
        return {"backward": 30} if rank == SLOW_RANK else None

    options = {
        "header": lambda rank: {"host": f"node{rank // 8}"},
        "like": lambda rank: rank if rank == SLOW_RANK else rank % (2 if shape.ranks == 8 else 5),
        "exchanges": shape.exchanges,
        "sampled": (lambda number: number % 100 == 50) if shape.exchanges else True,
    }
    if not folder.exists():
        write_ddp(folder, shape.ranks, shape.iterations, extra, **options)


def measure(command: str, run: Path, shape: Shape) -> tuple[float, float]:
    """Seconds, and GB at the peak."""
    shutil.rmtree(run / "exported", ignore_errors=True)
    arguments = [sys.executable, "-m", "rankprof", command, run, *["-o", run / "exported"] * (command == "export")]
    began, most_bytes = time.monotonic(), 0
    with psutil.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                most_bytes = max(
                    most_bytes, sum(each.memory_full_info().pss for each in (process, *process.children()))
                )
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        taken_s, lines = time.monotonic() - began, process.stdout.readlines()
    if command == "report":
        is_right = lines[0].startswith(
            f"Rank {SLOW_RANK} is slow in b"
        ) and f"over {shape.iterations - 2:,} " in "".join(lines)
    else:
        is_right = Path(lines[-1].strip()).read_text().count("iter_") == shape.iterations - 2
    if not is_right or len(lines) > MOST_LINES:
        raise RuntimeError("".join(lines))
    return taken_s, most_bytes / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here, and use those that are there")
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        runs = {Path(options.keep or scratch, name): SHAPES[name] for name in options.names}
        with ProcessPoolExecutor() as pool:
            list(pool.map(generate, runs, runs.values()))
        for run, shape in runs.items():
            for command in shape.commands:
                times_s, sizes_gb = map(sorted, zip(*(measure(command, run, shape) for _ in range(REPEATS))))
                each = ", ".join(f"{seconds:.1f}" for seconds in times_s)
                print(f"{run.name}, {command}: {each} s; {sizes_gb[-1]:.2f} GB", flush=True)
                missed |= times_s[REPEATS // 2] > shape.most_s or sizes_gb[-1] > shape.most_gb
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
