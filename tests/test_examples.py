"""Each example, run as its docstring says."""

import csv
import json
import sys
from pathlib import Path

import pytest
from harness import ON_CPU, ROOT, python, rows, run, slow, torchrun
from records import export

import rankprof

EXAMPLES = ROOT / "examples"


def test_the_plain_loop_has_the_same_loss_with_and_without_rankprof():
    off, on = (python(EXAMPLES / "plain_loop.py", env={**ON_CPU, "RANKPROF": switch}) for switch in (0, None))
    assert on.stdout == off.stdout != ""
    assert (len(off.said), len(on.said)) == (0, 1)
    modules = {row["module"] for row in rows(rankprof.load("rankprof-runs"), "modules", iteration=19)}
    assert modules == {"mlp", "mlp.0", "mlp.1", "mlp.2"}


def test_the_metrics_reach_tensorboard():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    python(EXAMPLES / "tensorboard_metrics.py", env=ON_CPU)
    logged = events.EventAccumulator("tensorboard-logs").Reload()
    recorded = rankprof.load("rankprof-runs").table("iterations")
    for name, column in (("iteration_ms", "time_ms"), ("backward_ms", "backward_ms")):
        values = {each.step: each.value for each in logged.Scalars(f"rankprof/{name}")}
        assert values == pytest.approx(dict(enumerate(recorded[column][:-1])), abs=0.002)
    assert {"rankprof/tokens_per_s", "rankprof/peak_bytes", "rankprof/waiting_ms"} <= set(logged.Tags()["scalars"])


@slow
def test_the_sweep_joins_its_configs_and_names_the_fastest_that_fits():
    job = run([sys.executable, "-m", "rankprof", "sweep", EXAMPLES / "sweep.toml"], env=ON_CPU)
    folder = Path("rankprof-sweep/sweep")
    results = {row["config"]: row for row in csv.DictReader((folder / "sweep.csv").read_text().splitlines())}
    labels = [f"{layout}-pp1-cp1-{recompute}" for layout in ("dp1-tp2", "dp2-tp1") for recompute in ("noRC", "RC")]
    assert {label: row["status"] for label, row in results.items()} == dict.fromkeys(labels, "ok")
    assert [line.split(",")[:2] for line in (folder / "peak_memory.csv").read_text().split()[1:]] == [
        [label, rank] for label in sorted(labels) for rank in "01"
    ]
    assert len((folder / "step_time_summary.csv").read_text().split()) == 1 + 4
    assert float(results[labels[2]]["peak_memory_mb"]) > float(results[labels[3]]["peak_memory_mb"]) + 50
    assert f"Fastest: {max(labels, key=lambda label: float(results[label]['tokens_per_s']))}, at " in job.stdout


def test_ddp_records_only_under_the_variable_and_its_losses_are_bit_identical():
    off = torchrun(2, EXAMPLES / "ddp.py", env=ON_CPU)
    assert not Path("rankprof-runs").exists()
    on = torchrun(2, EXAMPLES / "ddp.py", env={**ON_CPU, "RANKPROF": 1})
    assert on.stdout == off.stdout != ""
    assert on.said == ["rankprof: dp2-tp1-pp1-cp1-noRC, 2 ranks on cpu, finished"]
    recorded = rankprof.load("rankprof-runs")
    assert [
        len(rows(recorded, "modules", rank=1, phase=phase, module="Sequential")) for phase in ("train", "eval")
    ] == [
        24,
        8,
    ]


@slow
def test_patch_parallel_decode_writes_the_timings_at_1_2_and_4_ranks_in_both_dtypes():
    for ranks in (1, 2, 4):
        job = torchrun(ranks, EXAMPLES / "patch_parallel_decode.py", "--dtype", "bf16", "fp32", env=ON_CPU)
        errors = [float(line.split()[-1]) for line in job.stdout.splitlines()]
        assert errors == [pytest.approx(0, abs=0.02), 0]
    assert export(*Path("rankprof-runs").glob("2*"), "-o", "out") == 0
    for ranks in (1, 2, 4):
        for dtype in ("bf16", "fp32"):
            path = Path(f"out/world{ranks}-{dtype}/timings_pp{ranks}_world{ranks}_summary.txt")
            lines = path.read_text().splitlines()
            facts = f"dtype={dtype} shape=[1,3,3,48,64] compile=False channels_last=False"
            assert lines[0] == f"# world_size={ranks} pp_size={ranks} {facts}"
            assert "barriers gate to slowest" in lines[1]
            assert [line.split()[0] for line in lines[4:]] == [
                "[decode]",
                "iter_0",
                "iter_1",
                "iter_2",
                "mean",
                "min",
                "max",
            ]


@slow
def test_recomputation_lowers_the_peak_in_one_table():
    for arguments in ([], ["--recompute"]):
        python(EXAMPLES / "recomputation.py", *arguments, env=ON_CPU)
    assert export(*Path("rankprof-runs").glob("2*"), "-o", "out") == 0
    recomputed, kept = csv.DictReader(Path("out/peak_memory.csv").read_text().splitlines())
    assert [row["optimization_config"][16:] for row in (recomputed, kept)] == ["RC", "noRC"]
    assert float(kept["peak_memory_mb"]) - float(recomputed["peak_memory_mb"]) > 100


def test_the_hybrid_ring_is_right_and_has_several_payloads_and_unequal_passes():
    job = torchrun(4, EXAMPLES / "hybrid_ring.py", env=ON_CPU)
    assert float(job.stdout.split()[-1]) < 1e-5
    exported = json.loads(Path("rankprof-runs/latest/ring_attention_profile.json").read_text())
    assert [step["fine_grained_parts_list"] for step in exported["rank_3_fwd"]] == [
        [[["q", "kv"], 1]],
        [[[], 2]],
        [[["out"], 1]],
    ]
    assert [step["communication_list"] for step in exported["rank_3_bwd"]] == [
        [["q", 1], ["kv", 1]],
        [],
        [["dkv", 1]],
        [["dq", 1]],
    ]
    assert len(exported) == 4 * (2 + 4 * (3 + 4))
    assert exported["rank_0_fwd_comm_time_step_001(second)"] == 0 < exported["rank_0_bwd_comm_time_step_002(second)"]
