"""Judges a real `sweep --budget` by the full sweep of the same file. By default, that is Megatron's on simulated CUDA.

    PATH=$(scripts/environment frameworks-cuda):$PATH tests/devsim/run cuda python scripts/bench_budget.py FOLDER

The full sweep is kept in FOLDER/full, and is not run again. The budget's sweep starts afresh each time, in a new folder
beside it. Its winner's time is taken from the full sweep, so that both sides of the comparison are from one sweep.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

MEGATRON = Path(__file__).resolve().parents[1] / "tests/jobs/frameworks/megatron_layouts.toml"
MOST_BEHIND = 0.03


def swept(file, folder, *options):
    """The rows of `sweep.csv`, by label."""
    subprocess.run([sys.executable, "-m", "rankprof", "sweep", file, "-o", folder, *options], check=True)
    return {row["config"]: row for row in csv.DictReader((folder / "sweep.csv").read_text().splitlines())}


def times_ms(rows):
    return {label: float(row["iteration_ms"]) for label, row in rows.items() if row["status"] == "ok"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--file", type=Path, default=MEGATRON, help="a sweep file with one batch and no memory_limit")
    parser.add_argument("--budget", default="4")
    options = parser.parse_args()
    true_ms = times_ms(swept(options.file, options.folder / "full"))
    folder = Path(tempfile.mkdtemp(prefix="budget-", dir=options.folder))
    rows = swept(options.file, folder, "--budget", options.budget)
    order = [path.parent.name for path in sorted(folder.glob("*/result.json"), key=lambda path: path.stat().st_mtime)]
    found_ms = times_ms(rows)
    winner = min(found_ms, key=found_ms.get)
    behind = true_ms[winner] / min(true_ms.values()) - 1
    ran_out = [label for label in order[1:] if rows[label]["status"] == "out_of_memory"]
    print(f"{len(order)} of {len(rows)} configs ran: {', '.join(order)}")
    print(f"{winner} is {behind:.1%} from the best; {len(ran_out)} runs after the first ran out of memory")
    sys.exit(behind > MOST_BEHIND or bool(ran_out))
