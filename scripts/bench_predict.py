"""Measures `rankprof predict` and `sweep --budget` against configs that were all measured, and the speed of the first.

    python scripts/bench_predict.py FILE PATH... [--sizes 4 8] [--subsets 100] [--shift-priors 0.5]
    python scripts/bench_predict.py FILE PATH... --budget 4
    python scripts/bench_predict.py --speed

FILE is a sweep file, and each PATH is as for `--from`. The first form learns from some configs and is judged on the
rest: random subsets, all layouts but one, and all that do not use one axis. Every subset that is drawn counts. The
second replays a budget's choices, under a memory limit between each two neighbouring sizes of the measured configs.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from rankprof.analysis.predicting import memory, timing
from rankprof.analysis.predicting.budget import next_pick, smallest_by_layout
from rankprof.analysis.predicting.job import NEEDED
from rankprof.analysis.predicting.predictor import Predictor
from rankprof.analysis.runs.layout import AXES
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
    """For ranks' peaks, configs' peaks and times: each one's error, if it is in its interval, and the half-width."""
    layouts = Predictor(grid.model, known, None).predict([each.choice for each in unknown]).layouts
    by_label, peaks, highest, times = {each.config: each for each in layouts}, [], [], []
    for truth in unknown:
        said = by_label[truth.choice.label]
        for stage, peak_bytes in truth.peaks_bytes.items():
            peaks += [(*said.stages_bytes[stage], peak_bytes)] * said.ranks_per_stage
        if truth.peaks_bytes:
            highest.append((*said.peak_bytes, max(truth.peaks_bytes.values())))
        if truth.iteration_ns and said.iteration_ns:
            times.append((*said.iteration_ns, truth.iteration_ns))
    columns = (np.array(rows).reshape(-1, 4).T for rows in (peaks, highest, times))
    return [
        np.array([abs(value / true - 1), (least <= true) & (true <= most), (most - least) / 2 / value])
        for value, least, most, true in columns
    ]


def splits_of(measured, options):
    """By title, pairs of the configs to learn from and those to judge on."""

    def split(is_left_out):
        return [[each for each in measured if bool(is_left_out(each.choice)) == side] for side in (False, True)]

    splits = {}
    for size in options.sizes:
        draws = random.Random(options.seed)
        orders = [draws.sample(measured, len(measured)) for _ in range(options.subsets)]
        splits[f"{size} of {len(measured)} configs"] = [(order[:size], order[size:]) for order in orders]
    layouts = dict.fromkeys(each.choice.sizes for each in measured)
    splits["all layouts but one"] = [split(lambda choice, sizes=sizes: choice.sizes == sizes) for sizes in layouts]
    held_out = {axis: split(lambda choice, axis=axis: choice.ranks((axis,)) > 1) for axis in AXES}
    held_out["recomputation"] = split(lambda choice: choice.layout.recomputes)
    return {**splits, **{f"{len(pair[0])} without {name}": [pair] for name, pair in held_out.items() if all(pair)}}


def shifted_priors(deviations, seed):
    """Moves every prior at random, anew for each fit. A result that rested on tuned priors would not survive that."""
    draws, originals = random.Random(seed), [(each, dict(each)) for each in (memory.PRIORS, timing.PRIORS)]
    while True:
        for priors, original in originals:
            for name, prior in original.items():
                by = draws.choice([-deviations, deviations])
                priors[name] = lambda normal, prior=prior, by=by: prior(normal + by)
        yield


def accuracy(grid, measured, options):
    shifts = shifted_priors(options.shift_priors, options.seed)
    for title, pairs in splits_of([each for each in measured if not each.ran_out], options).items():
        results = [judged(grid, known, unknown) for (known, unknown), _ in zip(pairs, shifts)]
        for name, subsets in zip(("memory", "fullest rank", "time"), zip(*results)):
            errors, inside, widths = np.concatenate(subsets, 1)
            if not len(errors):
                continue
            worst = np.array([each[0].max(initial=0) for each in subsets])
            by_subset = f"; a subset's worst is {np.median(worst):.1%} in the median, and within 6% in "
            by_subset = f"{by_subset}{np.mean(worst <= 0.06):.0%} of them" * (len(worst) > 1)
            print(
                f"{title}, {name}: mean error {errors.mean():.1%}, worst {worst.max():.1%}{by_subset}; "
                f"{inside.mean():.0%} inside their intervals, whose median half-width is {np.median(widths):.1%}"
            )


def budgets(grid, measured, most):
    """As in a sweep, what a limit holds is the reserved memory. A table has only the peak."""
    truths = {each.choice: each for each in measured}
    sizes = {
        choice: np.inf if each.ran_out else each.reserved_bytes or max(each.peaks_bytes.values())
        for choice, each in truths.items()
    }
    steps, gaps, over = sorted(set(sizes.values()) - {np.inf}), [], 0
    for limit_bytes in [*(round((low * high) ** 0.5) for low, high in zip(steps, steps[1:])), None]:
        tried = [] if set(grid.model).issuperset(NEEDED) else [smallest_by_layout(list(truths)).choice]
        while len(tried) < most:
            predictor = Predictor(grid.model, [truths[each] for each in tried], limit_bytes)
            if (pick := next_pick(predictor, list(truths), tried, most - len(tried))) is None:
                break
            tried.append(pick.choice)
        fitting = {each: truths[each].iteration_ns for each in truths if sizes[each] <= (limit_bytes or steps[-1])}
        gaps.append(min(fitting.get(each, np.inf) for each in tried) / min(fitting.values()) - 1)
        over += sum(each not in fitting for each in tried[1:])
        labels = ", ".join(each.label + " (does not fit)" * (each not in fitting) for each in tried)
        print(f"{f'{limit_bytes >> 20} MiB' if limit_bytes else 'no limit'}: {gaps[-1]:.1%} from the best, by {labels}")
    within = sum(gap <= 0.03 for gap in gaps)
    print(f"within 3% of the best under {within} of {len(gaps)} limits; {over} runs after the first did not fit")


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
    parser.add_argument("--shift-priors", type=float, default=0, metavar="DEVIATIONS")
    parser.add_argument("--budget", type=int)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if not options.speed and len(options.paths) < 2:
        parser.error("give a sweep file and its measurements, or --speed")
    if options.speed:
        speed()
    else:
        grid = read_grid(options.paths[0])
        measured, _ = measurements_in(options.paths[1:], grid.ranks)
        budgets(grid, measured, options.budget) if options.budget else accuracy(grid, measured, options)
