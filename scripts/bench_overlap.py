"""How long a marked ring takes with rankprof, as a ratio to the same ring without it in the same processes.

    PATH=$(scripts/environment cuda):$PATH tests/devsim/run cuda python scripts/bench_overlap.py

On real devices, leave out the simulator. It needs four. The exit status is 1 if any ratio is over the limit.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from harness import KIND, SIMULATED, torchrun

LIMIT = 1.02
CASES = "exposed", "hidden"


def main() -> int:
    print(f"device: {'simulated ' if SIMULATED else ''}{KIND}")
    ratios = []
    for queues in ("8", "1") if KIND == "cuda" else (None,):
        with tempfile.TemporaryDirectory() as folder:
            facts = torchrun(4, "ring.py", *CASES, folder=folder, env={"CUDA_DEVICE_MAX_CONNECTIONS": queues}).facts[0]
        for case in CASES:
            bare_ms, profiled_ms = facts[f"{case} bare"]["iteration_ms"], facts[case]["iteration_ms"]
            ratios.append(profiled_ms / bare_ms)
            print(f"{case:8} work queues: {queues or '-'}  {bare_ms:7.1f} ms bare, ratio {ratios[-1]:.3f}")
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
