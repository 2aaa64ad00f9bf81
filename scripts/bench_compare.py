"""How often `rankprof compare` passes two runs of one job, and catches a planted 10% slowdown or 5% more memory.

    $(scripts/environment cpu)/python scripts/bench_compare.py

Each run is a torchrun launch of its own, of two ranks. It needs the machine to itself. The exit status is 1 if fewer
than 19 of 20 pairs pass, or a planted change is missed.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from harness import KIND, SIMULATED, torchrun

import rankprof
from rankprof.analysis.comparing.comparison import NO_REGRESSION, REGRESSION, compare

PAIRS, PLANTED = 20, 3
JOB = """
    import sys, planted, torch
    slower, extra_bytes = float(sys.argv[1]), int(sys.argv[2])
    device = planted.start()
    held = torch.ones((64 << 20) + extra_bytes, dtype=torch.uint8, device=device)
    model = torch.nn.parallel.DistributedDataParallel(planted.Block(20, 40 + 63 * slower).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(22):
        loss = model(torch.ones(4, 16, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
    planted.finish()
"""


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:

        def launch(slower: float = 0, extra_bytes: int = 0) -> rankprof.loading.LoadedRun:
            torchrun(2, JOB, slower, extra_bytes, folder=folder, env={"RANKPROF": 1})
            return rankprof.load(Path(folder, "rankprof-runs"))

        runs = [launch() for _ in range(PAIRS + 1)]
        same = [compare(base, new, 0.03) for base, new in zip(runs, runs[1:])]
        more_bytes = max(record.peak_bytes or 0 for record in runs[0].records) // 20
        slower = [compare(base, launch(slower=0.1), 0.03) for base in runs[:PLANTED]]
        larger = [compare(base, launch(extra_bytes=more_bytes), 0.03) for base in runs[:PLANTED]]
    print(f"device: {'simulated ' if SIMULATED else ''}{KIND}")
    failed = {}
    for name, comparisons, total in (
        ("the same", same, "median iteration"),
        ("slower", slower, "median iteration"),
        ("larger", larger, "peak memory"),
    ):
        failed[name] = sum(each.outcome == REGRESSION for each in comparisons)
        shares = sorted(change.share or 0 for each in comparisons for change in each.totals if change.name == total)
        print(f"{name:9} {failed[name]} of {len(comparisons)} fail; changes {shares[0]:+.1%} to {shares[-1]:+.1%}")
    passed = sum(each.outcome == NO_REGRESSION for each in same)
    print(f"{passed} of {len(same)} pairs of the same job pass; the rest are undecided or fail")
    caught = sum(
        verdict.outcome == REGRESSION
        for verdict in [*(each.time for each in slower), *(each.memory for each in larger)]
    )
    return int(passed < PAIRS - 1 or caught < 2 * PLANTED)


if __name__ == "__main__":
    sys.exit(main())
