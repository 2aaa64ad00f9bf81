"""An exported value is the run's own, or it is absent."""

import json
import re
import statistics
import time

import pytest
import torch
from harness import ON_CPU, csv_values, exported, python, run_folder, timing, torchrun

import rankprof
from rankprof.cli import main


@timing
def test_a_rings_mean_is_over_the_whole_run_and_not_its_first_iterations():
    taken_ms = []
    with rankprof.profile("runs"):
        for number in rankprof.iterate(range(400)):
            with rankprof.ring_pass() as ring, ring.step() as step, step.compute((0, 0)):
                began = time.perf_counter()
                time.sleep(0.002 if number < 40 else 0.006)
                taken_ms.append((time.perf_counter() - began) * 1e3)
    profile = json.loads(exported("runs")["ring_attention_profile.json"])
    assert profile["rank_0_fwd_compute_time_step_000(second)"] * 1e3 == pytest.approx(
        statistics.mean(taken_ms[2:]), rel=0.1
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The ranks take turns to be slow."""
    source = """
        import os, time, planted, rankprof
        planted.start()
        for name in ("free", "gated"):
            with rankprof.profile(name, barrier=name == "gated"):
                for number in rankprof.iterate(range(10)):
                    time.sleep(0.01 + 0.02 * (number % 2 == int(os.environ["RANK"])))
        planted.finish()
    """
    return torchrun(2, source, env=ON_CPU, folder=tmp_path_factory.mktemp("turns"))


def test_with_barriers_the_table_and_the_timings_give_one_mean(job):
    (mean_ms,) = re.findall(r"  mean\t(.*)", exported(job.folder / "gated")["timings_pp1_world2_summary.txt"])
    assert csv_values(job.folder / "gated", "step_time_summary.csv") == [pytest.approx(float(mean_ms), abs=1e-3)]
    assert float(mean_ms) >= 30


def test_without_every_rank_there_is_no_slowest_rank(job, tmp_path, capsys):
    record = str(run_folder(job.folder / "free") / "rank-00000.jsonl")
    assert main(["export", record, "-o", "out"]) == 0
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["peak_memory.csv"]
    assert "The slowest rank's train times are left out, as nothing of rank 1 is recorded" in capsys.readouterr().err
    assert main(["report", record, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["phases"]["train"]["iteration_ms"]["mean"] is None


@pytest.mark.parametrize("iterations", [0, 5])
def test_a_run_that_ran_out_of_memory_has_no_peak(iterations, tmp_path):
    with pytest.raises(torch.cuda.OutOfMemoryError), rankprof.profile("runs"):
        list(rankprof.iterate(range(iterations)))
        deadline = time.monotonic() + 60
        while iterations and not list(tmp_path.rglob("peak_memory.csv")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        raise torch.cuda.OutOfMemoryError("Tried to allocate")
    main(["export", "runs", "-o", "out"])
    assert not list(tmp_path.rglob("peak_memory.csv"))


def test_a_peak_is_not_inherited_from_an_earlier_profile():
    python(
        """
        import torch, rankprof
        for name, mib in (("large", 300), ("small", 1), ("larger", 400)):
            with rankprof.profile(name):
                for _ in rankprof.iterate(range(3)):
                    torch.ones(mib << 20, dtype=torch.uint8)
            torch.ones(350 << 20, dtype=torch.uint8)
        """,
        env=ON_CPU,
    )
    assert "peak_memory.csv" not in exported("small")
    (large,), (larger,) = (csv_values(name, "peak_memory.csv") for name in ("large", "larger"))
    assert larger - large == pytest.approx(100, abs=15)


def test_each_benchmark_has_a_block_of_its_own_under_its_own_dtype():
    model, found = torch.nn.Linear(4, 4), {}
    with rankprof.profile("runs"):
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
            x = torch.ones(4, dtype=dtype)
            found[name] = rankprof.benchmark(lambda x=x: model.to(x.dtype)(x), warmup=1, repeat=3).slowest_ms
    texts = [path.read_text() for path in run_folder("runs").rglob("timings_*")]
    written = {re.search(r"dtype=(\w+)", text)[1]: re.findall(r"  iter_\d\t(.*)", text) for text in texts}
    assert written == {name: [f"{ms:.4f}" for ms in times] for name, times in found.items()}
