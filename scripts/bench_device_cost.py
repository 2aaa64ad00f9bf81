"""The host time of a span and of a marked ring step on a device, over that of the device calls that they need.

    PATH=$(scripts/environment cuda):$PATH tests/devsim/run cuda python scripts/bench_device_cost.py

On real devices, leave out the simulator. The one rank sends to itself. The exit status is 1 if a limit is
missed.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from harness import KIND, SIMULATED, torchrun

LIMITS = {"span": 2.5, "step": 2.5}  # with detail


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        costs = torchrun(1, "cost.py", "device_calls", folder=folder).facts[0]
    print(f"device: {'simulated ' if SIMULATED else ''}{KIND}")
    missed = False
    for name, limit in LIMITS.items():
        without, with_detail = (costs[f"{mode} {name}"] / costs[f"bare {name}"] for mode in ("sampled", "detailed"))
        missed |= with_detail > limit
        ratios = f"{without:.2f} times that without detail, and {with_detail:.2f} with it (limit {limit})"
        print(f"{name}: bare calls {costs[f'bare {name}']:.1f} us; {ratios}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
