"""Real frameworks, unmodified, under `RANKPROF=1`. Each job makes eight updates."""

import csv
import json
import os
import re
import statistics
from pathlib import Path

import pytest
from harness import (
    JOBS,
    csv_values,
    environment,
    exported,
    free_port,
    median,
    planted,
    rows,
    run_folder,
    run_in,
    script,
    torchrun_command,
)

import rankprof

FRAMEWORKS = JOBS / "frameworks"
ON = {"RANKPROF": 1}
CHECKOUTS = pytest.mark.skipif(
    not {"MINDSPEED_DIR", "MEGATRON_LM_DIR"} <= set(os.environ),
    reason="MINDSPEED_DIR and MEGATRON_LM_DIR must name source checkouts",
)


def torchrun(ranks, job, *arguments):
    return ["python", *torchrun_command(ranks)[1:], FRAMEWORKS / job, *arguments]


def loaded(job, config, evaluations=0, ranks=2, kind="cpu"):
    print(job.stderr[-2500:])
    assert job.said == [f"rankprof: {config}, {ranks} ranks on {kind}, finished"]
    run, files = rankprof.load("rankprof-runs"), exported("rankprof-runs")
    times = [[row["time_ms"] for row in rows(run, "iterations", rank=rank, phase="train")][2:] for rank in range(ranks)]
    assert files["step_time_summary.csv"].split()[1].startswith(f"{config},")
    assert csv_values("rankprof-runs", "step_time_summary.csv") == [pytest.approx(max(map(statistics.mean, times)))]
    assert csv_values("rankprof-runs", "peak_memory.csv") == [size / 2**20 for size in run.table("ranks")["peak_bytes"]]
    timings = files[f"timings_pp{re.search('pp(.)', config)[1]}_world{ranks}_summary.txt"]
    assert "".join(f"  iter_{index}\t{max(each):.4f}\n" for index, each in enumerate(zip(*times))) in timings
    for rank in range(run.world_size):
        counts = [len(rows(run, "iterations", rank=rank, phase=phase, finished=True)) for phase in ("train", "eval")]
        assert counts == [8, evaluations]
    return run


def on_and_off(command, env=None):
    """On the CPU, where losses mean something."""
    off, on = (run_in("frameworks", command(), env={**(env or {}), **switch}) for switch in ({}, ON))
    assert on.facts == off.facts
    assert [(facts["updates"], len(facts["losses"]) >= 8) for facts in on.facts.values()] == [(8, True)] * 2
    return on


def parts_seen(run, **where):
    table = rows(run, "iterations", phase="train", **where)
    names = "data", "forward", "backward", "recompute", "optimizer", "checkpoint", "graph"
    return {name for name in names if any(row[f"{name}_ms"] for row in table)}


TRAINING = {"forward", "backward", "optimizer"}


def test_the_hugging_face_trainer():
    run = loaded(on_and_off(lambda: torchrun(2, "hf_trainer.py")), "dp2-tp1-pp1-cp1-RC", evaluations=6)
    assert parts_seen(run) == {*TRAINING, "data", "recompute", "checkpoint"}
    assert median(run, "iterations", "tokens", phase="train") == 2 * 2 * 16
    assert run.meta == {"dtype": "fp32", "compile": False}


def test_lightning():
    run = loaded(on_and_off(lambda: torchrun(2, "lightning_fit.py")), "dp2-tp1-pp1-cp1-noRC", evaluations=6)
    assert parts_seen(run) == {*TRAINING, "data", "checkpoint"}
    assert [each.has_optimizer for each in run.records[0].saves] == [True, True, False]


def test_accelerate_launch():
    def command():
        options = "--multi_gpu", "--num_processes=2", "--num_machines=1", "--mixed_precision=no", "--dynamo_backend=no"
        address = "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()
        return ["accelerate", "launch", *options, *address, FRAMEWORKS / "accelerate_loop.py"]

    run = loaded(on_and_off(command, {"ACCELERATE_USE_CPU": 1}), "dp2-tp1-pp1-cp1-noRC")
    assert median(run, "modules", "calls") == 2


def test_deepspeed_zero_under_its_launcher():
    ports = []

    def command():
        ports.append(free_port())
        address = "--master_addr", "127.0.0.1", "--master_port", ports[-1]
        return ["deepspeed", "--num_gpus", 2, *address, FRAMEWORKS / "deepspeed_zero.py"]

    try:
        run = loaded(on_and_off(command, {"DS_ACCELERATOR": "cpu"}), "dp2-tp1-pp1-cp1-noRC")
    finally:
        for port in ports:
            for buffer in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_127.0.0.1_{port}_*"):
                buffer.unlink()
    assert median(run, "modules", "calls") == 2


@pytest.mark.parametrize(("axis", "label", "shares"), [("tp", "dp1-tp2-pp1-cp1", 1), ("sp", "dp1-tp1-pp1-cp2", 2)])
def test_deepspeeds_autotp_and_ulysses(axis, label, shares):
    env = {"DS_ACCELERATOR": "cpu", "DS_SHM_COMM_OP": 0}
    run = loaded(on_and_off(lambda: torchrun(2, "deepspeed_layouts.py", axis), env), f"{label}-noRC")
    (mean_ms,) = csv_values("rankprof-runs", "step_time_summary.csv")
    assert run.throughput["train"]["tokens_per_s"] == pytest.approx(shares * 16e3 / mean_ms)
    passes = [(row["method"], row["direction"]) for row in rows(run, "ring_steps", rank=0, iteration=5)]
    assert passes == [("all_to_all", way) for way in ("fwd", "fwd", "bwd", "bwd") if axis == "sp"]


def beside(*folders):
    """Variables that put these folders of the CUDA frameworks' environment first on the path."""
    home = environment("frameworks-cuda").parent
    return {"PYTHONPATH": os.pathsep.join(map(str, [JOBS, *(home / folder for folder in folders)]))}


def test_recomputation_through_transformer_engine_is_a_part_of_its_own():
    run_in("cuda", ["python", FRAMEWORKS / "te_checkpoint.py"], "cuda", beside("transformer-engine"))
    for run in (rankprof.load(f"reentrant-{reentrant}") for reentrant in (True, False)):
        found = [median(run, "iterations", f"{part}_ms") for part in ("recompute", "backward")]
        assert (run.config, found) == ("dp1-tp1-pp1-cp1-RC", [planted(10, "cuda"), planted(20, "cuda")])


def test_megatrons_flex_dispatcher_is_known_to_communicate_inside_kernels():
    source = """
        import torch, rankprof
        from megatron.core.transformer import TransformerConfig
        model = torch.nn.Linear(2, 2)
        model.config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
        vars(model.config).update(moe_token_dispatcher_type="flex", moe_flex_dispatcher_backend="hybridep")
        with rankprof.profile("runs"), rankprof.iteration():
            model(torch.ones(2)).sum().backward()
    """
    run_in("frameworks-cuda", ["python", script(source)], "cuda")
    assert '["HybridEP"]' in (run_folder("runs") / "rank-00000.jsonl").read_text()


def test_megatron_core_counts_each_token_once():
    job = run_in("frameworks-cuda", torchrun(4, "megatron_core_gpt.py"), "cuda", ON)
    run = loaded(job, "dp1-tp2-pp2-cp1-noRC", ranks=4, kind="cuda")
    assert [facts["updates"] for facts in job.facts.values()] == [8] * 4
    assert [(row["tp"], row["pp"]) for row in rows(run, "ranks")] == [(0, 0), (1, 0), (0, 1), (1, 1)]
    assert [parts_seen(run, rank=rank) for rank in (0, 3)] == [TRAINING] * 2
    mean_s = float(Path("rankprof-runs/latest/step_time_summary.csv").read_text().split(",")[-1]) / 1e3
    assert run.throughput["train"]["tokens_per_s"] == pytest.approx(4 * 2 * 32 / mean_s)


@pytest.mark.parametrize(
    ("folders", "tp", "parts"),
    [
        (["torchtitan-0.2.2"], 2, {*TRAINING, "data", "recompute"}),
        ([], 1, {"data", "graph", "optimizer"}),
        (["torchtitan-0.4.0", "torchtitan-0.4.0-data"], 1, {"data", "graph", "optimizer"}),
    ],
    ids=["0.2.2", "0.3.0", "0.4.0"],
)
def test_torchtitan(folders, tp, parts):
    job = run_in("frameworks-cuda", torchrun(2 * tp, "titan_debug.py", tp), "cuda", {**ON, **beside(*folders)})
    run = loaded(job, f"dp2-tp{tp}-pp1-cp1-RC", ranks=2 * tp, kind="cuda")
    assert re.search(r"step: +8", job.stdout + job.stderr)
    assert parts_seen(run, warmup=False) == parts
    (mean_ms,) = csv_values("rankprof-runs", "step_time_summary.csv")
    assert run.throughput["train"]["tokens_per_s"] == pytest.approx(2 * 256e3 / mean_ms)


@CHECKOUTS
def test_pretrain_gpt_under_mindspeed():
    options = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --eval-interval 5 --eval-iters 1"
    options += " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    command = torchrun(4, "mindspeed_gpt.py", *options.split())
    job = run_in("mindspeed", command, "ascend", {**ON, "CUDA_DEVICE_MAX_CONNECTIONS": 1})
    run = loaded(job, "dp1-tp2-pp2-cp1-RC", evaluations=3 * 4, ranks=4, kind="npu")
    assert re.search(r"iteration +8/", job.stdout)
    assert parts_seen(run, rank=0) == {*TRAINING, "data", "recompute"}
    assert median(run, "iterations", "tokens", phase="train", rank=0) == 4 * 2 * 64  # the first stage has them
    assert len(Path("rankprof-runs/latest/peak_memory.csv").read_text().split()) == 1 + 4


@CHECKOUTS
def test_a_sweep_of_gpt_under_mindspeed_with_a_device_that_one_config_outgrows():
    """The source's six configs, with two stages in place of four, since eight simulated ranks are too slow here."""
    options = """
        --tensor-model-parallel-size={tp} --pipeline-model-parallel-size={pp} --context-parallel-size={cp}
        --context-parallel-algo megatron_cp_algo --train-iters 100000 --eval-interval 100000
        --num-layers 8 --hidden-size 256 --seq-length 1024 --max-position-embeddings 1024
    """
    command = list(map(str, torchrun(4, "mindspeed_gpt.py", *options.split())))
    Path("gpt.toml").write_text(
        f"command = {json.dumps(command)}\nranks = 4\niterations = 3\n"
        'recompute_arguments = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"\n'
        "[grid]\ndp = [1, 2]\ntp = [1, 2]\npp = 2\ncp = [1, 2]\nrecompute = [true, false]\n"
        "[env]\nCUDA_DEVICE_MAX_CONNECTIONS = 1\n"
    )

    def sweep(folder, **env):
        job = run_in("mindspeed", ["rankprof", "sweep", "gpt.toml", "-o", folder], "ascend", env)
        print(job.stdout)
        return job, {row["config"]: row for row in csv.DictReader(Path(folder, "sweep.csv").read_text().splitlines())}

    _, results = sweep("roomy")
    layouts = "dp1-tp1-pp2-cp2", "dp1-tp2-pp2-cp1", "dp2-tp1-pp2-cp1"
    labels = [f"{layout}-{recompute}" for layout in layouts for recompute in ("RC", "noRC")]
    assert {label: row["status"] for label, row in results.items()} == dict.fromkeys(labels, "ok")
    assert [line.split(",")[0] for line in Path("roomy/peak_memory.csv").read_text().split()[1::4]] == labels
    assert len(Path("roomy/step_time_summary.csv").read_text().split()) == 1 + 6
    peaks = sorted(float(row["peak_memory_mb"]) for row in results.values())
    job, results = sweep("small", DEVSIM_MEMORY_MIB=round(peaks[-1]))
    assert [label for label, row in results.items() if row["status"] != "ok"] == [labels[-1]]
    assert results[labels[-1]]["status"] == "out_of_memory"
    assert f"Fastest: {max(labels[:-1], key=lambda label: float(results[label]['tokens_per_s']))}," in job.stdout
