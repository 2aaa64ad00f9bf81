import json
import re
import sys
from pathlib import Path

import pytest
from harness import DEVICES, KIND, SIMULATED, SLOW, run

import rankprof


@pytest.mark.skipif(SIMULATED and not SLOW, reason="slow; scripts/check-all runs it on this device")
def test_the_demo_trains_on_accelerators_if_there_are_four_and_leaves_every_file():
    job = run([sys.executable, "-m", "rankprof", "demo", "-o", "demo runs"], env={"RANKPROF_PEAK_TFLOPS": 100})
    assert job.said == [
        f"rankprof: dp1-tp1-pp1-cp4-noRC, 4 ranks on {KIND if DEVICES >= 4 else 'cpu'}, finished",
        "rankprof: wrote demo runs/rankprof-latest/report.html",
    ]
    assert [
        line
        for line in job.stderr.splitlines()
        if re.search("note:(?!.*(this (version of )?PyTorch|from a sample))", line)
    ] == []
    assert len(re.findall(r"^ +\d +\d( +\d+\.\d\d){4}$", job.stdout, re.MULTILINE)) == 4 * 4
    if not SIMULATED:  # which does no arithmetic
        first, last = map(float, re.search(r"from (\S+) to (\S+)\.", job.stdout).groups())
        assert last < first / 10
    folder = Path("demo runs/rankprof-latest")
    assert len(json.loads((folder / "ring_attention_profile.json").read_text())) == 4 * 2 * (1 + 4 * 4)
    assert len((folder / "peak_memory.csv").read_text().split()) == 1 + 4
    assert "Each rank in each step of the" in (folder / "report.html").read_text()
    assert "iter_17\t" in (folder / "timings_pp1_world4_summary.txt").read_text()
    assert min(rankprof.load(folder).table("modules")["backward_ms"]) > 0
