"""`capture = true` in a sweep's file."""

import csv
import sys
from pathlib import Path

from harness import ON_CPU, run, script, slow


@slow
def test_a_sweep_captures_each_config_after_its_timed_iterations():
    source = """
        import sys, time, torch
        from torch.utils.checkpoint import checkpoint
        model = torch.nn.Linear(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            batch = torch.ones(2, 8)
            (checkpoint(model, batch, use_reentrant=False) if sys.argv[1] == "1" else model(batch)).sum().backward()
            optimizer.step()
            time.sleep(0.02)
    """
    command = [sys.executable, str(script(source)), "{recompute}"]
    Path("s.toml").write_text(
        f"command = {command}\ncapture = true\nmax_iterations = 5\n[grid]\nrecompute = [false, true]"
    )
    run([sys.executable, "-m", "rankprof", "sweep", "s.toml", "-o", "out"], env=ON_CPU)
    rows = csv.DictReader(Path("out/operator_latency_by_category.csv").read_text().splitlines())
    configs = [row["optimization_config"] for row in rows if row["op_type"] == "aten::addmm"]
    assert configs == ["dp1-tp1-pp1-cp1-RC", "dp1-tp1-pp1-cp1-noRC"]
    assert all(
        "2x8;8x4->2x4" in Path("out", each, "rank_0/matrix_operator_latency.csv").read_text() for each in configs
    )
