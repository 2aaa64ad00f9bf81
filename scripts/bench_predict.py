"""Measures `rankprof predict`: its errors when it learns from random subsets of some measurements, and its speed.

    python scripts/bench_predict.py FILE PATH... [--sizes 4 8] [--subsets 100]
    python scripts/bench_predict.py --speed

FILE is a sweep file, and each PATH is as for `--from`. Every subset that is drawn counts.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rankprof.analysis.predicting.predictor import Predictor
from rankprof.sweep.evidence import measurements_in
from rankprof.sweep.plan import read_grid

GRID = """\
[grid]
dp = {}
tp = [1, 2, 4, 8]
pp = [1, 2, 4, 8, 16]
cp = [1, 2, 4, 8, 16]
recompute = [false, true]

[model]
layers = 32
hidden = 4096
heads = 32
ffn = 11008
vocabulary = 32000
sequence = 4096
micro_batches = 32
"""


def judged(grid, known, unknown):
    """For memory and for time, each true value's error, whether it is in its interval, and the half-width."""
    layouts = Predictor(grid.model, known, None).predict([each.choice for each in unknown]).layouts
    by_label, memory, times = {each.config: each for each in layouts}, [], []
    for truth in unknown:
        said = by_label[truth.choice.label]
        for stage, peak_bytes in truth.peaks_bytes.items():
            memory += [(*said.stages_bytes[stage], peak_bytes)] * said.ranks_per_stage
        if truth.iteration_ns and said.iteration_ns:
            times.append((*said.iteration_ns, truth.iteration_ns))
    columns = (np.array(rows).reshape(-1, 4).T for rows in (memory, times))
    return [
        np.array([abs(value / true - 1), (least <= true) & (true <= most), (most - least) / 2 / value])
        for value, least, most, true in columns
    ]


def accuracy(options):
    grid = read_grid(options.paths[0])
    measured = [each for each in measurements_in(options.paths[1:], grid.ranks)[0] if not each.ran_out]
    splits = {}
    for size in options.sizes:
        draws = random.Random(options.seed)
        orders = [draws.sample(measured, len(measured)) for _ in range(options.subsets)]
        splits[f"{size} of {len(measured)} configs"] = [(order[:size], order[size:]) for order in orders]
    splits["all layouts but one"] = [
        [[each for each in measured if (each.choice.sizes == sizes) == is_left_out] for is_left_out in (False, True)]
        for sizes in dict.fromkeys(each.choice.sizes for each in measured)
    ]
    for title, pairs in splits.items():
        results = [judged(grid, known, unknown) for known, unknown in pairs]
        for name, subsets in zip(("memory", "time"), zip(*results)):
            errors, inside, widths = np.concatenate(subsets, 1)
            worst = [each[0].max() for each in subsets]
            print(
                f"{title}, {name}: mean error {errors.mean():.1%}; a subset's worst is "
                f"{np.median(worst):.1%} in the median, {np.mean(worst):.1%} on average and {max(worst):.1%} at most, "
                f"and within 6% in {np.mean(np.array(worst) <= 0.06):.0%} of them; "
                f"{inside.mean():.0%} inside their intervals, whose median half-width is {np.median(widths):.1%}"
            )


def speed():
    with tempfile.TemporaryDirectory() as folder:
        grid, table = Path(folder, "grid.toml"), Path(folder, "step_time_summary.csv")
        grid.write_text(GRID.format(list(range(1, 51))))
        rows = (f"dp2-tp{tp}-pp{pp}-cp1-RC,{40000 / (tp * pp) ** 0.8}\n" for tp in (1, 2, 4, 8) for pp in (1, 4))
        table.write_text("optimization_config,iteration_time_ms\n" + "".join(rows))
        for form in ([], ["--json"]):
            for _ in range(3):
                began = time.perf_counter()
                command = [sys.executable, "-m", "rankprof", "predict", grid, "--from", table, *form]
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
                print(f"10,000 layouts as {'JSON' if form else 'text'}: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--sizes", nargs="+", type=int, default=[4, 8])
    parser.add_argument("--subsets", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if not options.speed and len(options.paths) < 2:
        parser.error("give a sweep file and its measurements, or --speed")
    speed() if options.speed else accuracy(options)
