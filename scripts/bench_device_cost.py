"""The host time of a span and of a marked ring step on a device, over that of the device calls that they need.

    PATH=$(scripts/environment cuda):$PATH tests/devsim/run cuda python scripts/bench_device_cost.py

On real devices, leave out the simulator. The one rank sends to itself. The exit status is 1 if a long run misses
the limit.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from harness import KIND, SIMULATED, torchrun

from rankprof.hooks.timing.sampling import Sampler

LIMIT = 1.5
# For each: how many there are in an iteration of a second, and the rows of one.
SHAPES = {"span": (300, 1), "step": (300, 5)}


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        costs = torchrun(1, "cost.py", "device_calls", folder=folder).facts[0]
    print(f"device: {'simulated ' if SIMULATED else ''}{KIND}")
    means = []
    for name, (count, rows) in SHAPES.items():
        sampler = Sampler()
        sampler.learn(count * rows, 10**9, with_events=True)
        without, with_detail = (costs[f"{mode} {name}"] / costs[f"bare {name}"] for mode in ("sampled", "detailed"))
        means.append(sampler.rate * with_detail + (1 - sampler.rate) * without)
        ratios = f"{without:.2f} times that without detail, {with_detail:.2f} with it, {means[-1]:.2f} in a long run"
        print(f"{name}: bare calls {costs[f'bare {name}']:.1f} us; {ratios}")
    return int(max(means) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
