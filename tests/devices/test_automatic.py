"""`RANKPROF=1`, on scripts that hold no call."""

import importlib.util
import statistics

import pytest
from harness import (
    KIND,
    SIMULATED,
    median,
    needs_cuda,
    needs_simulator,
    planted,
    python,
    rows,
    same_peak,
    slow,
    slow_on_ascend,
    timing,
    torchrun,
)
from records import SHARED, needs_shared

import rankprof

MIB = 1 << 20
ON = {"RANKPROF": 1}
PARTS = "data", "forward", "backward", "recompute", "optimizer", "checkpoint", "gc", "graph", "other"


def load(job):
    return rankprof.load(job.folder / "rankprof-runs")


def parts(run, names=PARTS, **where):
    return {part: median(run, "iterations", f"{part}_ms", **where) for part in names}


def at_least(ms):
    """On the CPU, torch's own work on the host is device time too, and adds to what was planted."""
    return pytest.approx(ms * 1.15 + 4, abs=ms * 0.15 + 4) if KIND == "cpu" else planted(ms)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    env = {**ON, "RANKPROF_MODULE_DEPTH": 1}
    return torchrun(2, "unmarked.py", "parts", folder=tmp_path_factory.mktemp("parts"), env=env)


@timing
def test_planted_parts_come_back_and_evaluation_inflates_nothing(job):
    run, expected = load(job), {"data": 10, "forward": 20, "backward": 40, "recompute": 12, "optimizer": 8, "other": 3}
    for rank in (0, 1):
        found = parts(run, rank=rank, phase="train")
        assert found == {part: at_least(expected[part]) if part in expected else 0 for part in found}
        after_evaluation = [rows(run, "iterations", rank=rank, phase="train")[number] for number in (3, 6, 9)]
        assert statistics.median(row["other_ms"] + row["data_ms"] for row in after_evaluation) == at_least(13)
        assert median(run, "iterations", "time_ms", rank=rank, phase="eval") == at_least(17)
        assert [len(rows(run, "iterations", rank=rank, phase=phase)) for phase in ("train", "eval")] == [12, 12]


def test_the_parts_never_come_to_more_than_their_iteration(job):
    assert min(row[f"{part}_ms"] for row in rows(load(job), "iterations") for part in PARTS) >= 0


@timing
def test_the_label_the_coordinates_and_the_modules_are_detected(job):
    run = load(job)
    assert (run.config, run.assumed) == ("dp2-tp1-pp1-cp1-RC", [])
    assert (run.meta, run.table("ranks")["dp"]) == ({"dtype": "fp32", "compile": False}, [0, 1])
    columns = "forward_ms", "backward_ms", "recompute_ms"
    found = [median(run, "modules", column, module="Model.first", phase="train") for column in columns]
    assert found == [at_least(12), at_least(24), at_least(12)]


@needs_simulator
def test_no_host_synchronisation_is_added_and_no_other_device_is_touched(job):
    assert job.facts == torchrun(2, "unmarked.py", "parts").facts
    assert [facts["device_mask"] for facts in job.facts.values()] == [1, 2]


@timing
@slow_on_ascend
def test_stalls_on_the_host_count_as_data_collection_and_saving():
    job = python("unmarked.py", "pauses", env=ON)
    found = parts(load(job))
    assert [found["data"], found["checkpoint"]] == [planted(30, "cpu"), planted(40, "cpu")]
    # Each collection follows an update, so it is in the next iteration.
    assert found["gc"] == planted(statistics.median(job.facts[0]["collections_ms"][1:-1]), "cpu")


def test_the_peak_is_explained_and_kept_though_the_job_resets_the_counter():
    job = python("unmarked.py", "memory", env={**ON, "RANKPROF_MODULE_DEPTH": 1})
    run = load(job)
    (peak,), (rank,) = rows(run, "peaks"), rows(run, "ranks")
    assert [peak[name] for name in ("phase", "iteration", "part", "module")] == ["train", 5, "forward", "Sequential.1"]
    assert [peak[f"{name}_bytes"] for name in ("parameter", "gradient", "optimizer")] == [6 * MIB] * 3
    # On the CPU, blocks that the iteration has freed stay resident in glibc's heap, and are part of the peak.
    least_mib, most_mib = (-8, 16) if KIND == "cpu" else (-0.1, 0.1)
    assert least_mib <= peak["activation_bytes"] / MIB - (4 + 40 + 200) <= most_mib
    assert "in train iteration 5, during forward of Sequential.1. It then held 6.0 MiB of parameters" in job.stderr
    if KIND != "cpu":
        readings = job.facts[0]["readings"]
        assert readings == python("unmarked.py", "memory").facts[0]["readings"]
        assert peak["allocated_bytes"] == rank["peak_bytes"] == max(readings) > readings[-1]
        assert peak["allocated_bytes"] <= peak["reserved_bytes"] <= peak["device_used_bytes"]
        kept = [median(run, "modules", "kept_bytes", module=f"Sequential.{number}") / MIB for number in range(3)]
        assert kept == pytest.approx([4, 40, 8], abs=0.01)
        assert rank["growth_bytes"] / MIB == pytest.approx(2, abs=0.01)
        assert "memory grows with each iteration, by up to 2.0 MiB" in job.stderr


@pytest.mark.skipif(KIND != "cpu", reason="is about glibc's heap")
def test_where_freed_blocks_are_returned_at_once_the_cpus_activations_are_the_planted_ones():
    job = python("unmarked.py", "memory", env={**ON, "RANKPROF_MODULE_DEPTH": 1, "MALLOC_MMAP_THRESHOLD_": MIB})
    (peak,) = rows(load(job), "peaks")
    assert peak["activation_bytes"] / MIB == pytest.approx(4 + 40 + 200, abs=3)


@pytest.mark.skipif(KIND != "cpu", reason="is about resident memory")
def test_weights_that_are_read_in_from_a_mapped_file_are_no_activations():
    (peak,) = rows(load(python("unmarked.py", "mapped", env=ON)), "peaks")
    assert (peak["parameter_bytes"] / MIB, peak["activation_bytes"] / MIB) == (256, pytest.approx(0, abs=20))


def failure(job):
    (row,) = rows(load(job), "peaks", kind="out_of_memory")
    return row


def test_a_job_that_catches_running_out_of_memory_has_not_failed():
    job = python("unmarked.py", "out_of_memory", env={**ON, "RANKPROF_MODULE_DEPTH": 1})
    run, row = load(job), failure(job)
    assert (run.status, run.table("iterations")["finished"]) == ("finished", [True] * 6)
    assert (row["iteration"], row["module"], row["request_bytes"]) == (2, "Sequential.1", pytest.approx(1 << 50))
    assert "ran out of memory and went on" in job.stderr
    assert run.table("ranks")["allocator_retries"] == [None if KIND == "cpu" else 1]


def test_dying_of_it_is_explained_with_allocated_reserved_and_device_wide_use_apart():
    job = python("unmarked.py", "out_of_memory", "fatal", env={**ON, "RANKPROF_MODULE_DEPTH": 1}, check=False)
    row = failure(job)
    assert (job.status, load(job).status) == (1, "out_of_memory")
    assert (row["iteration"], row["part"], row["module"]) == (4, "forward", "Sequential.2")
    assert (row["request_bytes"], row["parameter_bytes"]) == (pytest.approx(1 << 49), 6 * MIB)
    assert "rank 0 ran out of memory in train iteration 4, during forward of Sequential.2, asking for " in job.stderr
    if KIND != "cpu":
        assert row["activation_bytes"] / MIB == pytest.approx(4 + 40 + 8, abs=0.1)


@needs_cuda
def test_memory_that_the_allocator_does_not_hold_shows_as_device_wide_use():
    job = python(
        """
        import ctypes, os, planted, torch
        device = planted.start()
        model = torch.nn.Linear(2, 2).to(device)
        model(torch.ones(2, device=device)).sum().backward()
        # As NCCL does, this takes memory behind the allocator's back.
        runtime = ctypes.CDLL(os.environ.get("DEVSIM_LIBRARY") or "libcudart.so." + torch.version.cuda.split(".")[0])
        runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(torch.cuda.mem_get_info()[0] - (1 << 29)))
        torch.empty(1 << 28, device=device), torch.empty(1 << 28, device=device)
        """,
        env=ON,
        check=False,
    )
    row = failure(job)
    assert row["allocated_bytes"] <= row["reserved_bytes"] < 256 * MIB
    assert row["device_total_bytes"] - row["device_used_bytes"] < row["request_bytes"] == 1 << 30


@needs_cuda
@timing
def test_a_replayed_graph_is_timed_whole_and_its_capture_is_not_spoilt():
    run = load(python("unmarked.py", "graph", env=ON))
    assert len(rows(run, "iterations", finished=True)) == 1 + 7
    measured = [part for part in PARTS if part != "data"]
    assert parts(run, measured) == {part: planted(30 * (part == "graph")) for part in measured}


@needs_shared
@pytest.mark.skipif(KIND != "cpu" and not SIMULATED, reason="these jobs plant their times in a simulator's cycles")
@pytest.mark.parametrize(
    ("name", "iterations", "config"), [("ddp", 6, "dp2-tp1-pp1-cp1-noRC"), ("pipeline", 4, "dp1-tp1-pp2-cp1-noRC")]
)
@timing
@slow
def test_the_shared_jobs_run_unmodified(name, iterations, config):
    if name == "pipeline" and importlib.util.find_spec("torch.distributed.pipelining") is None:
        pytest.skip("this PyTorch has no pipelining")
    arguments = 2, SHARED / "jobs" / f"{name}.py", f"--iterations={iterations}"
    job, bare = torchrun(*arguments, env=ON), torchrun(*arguments)
    run = load(job)
    assert (run.config, len(rows(run, "iterations", finished=True))) == (config, 2 * iterations)
    assert median(run, "iterations", "forward_ms", rank=1) == pytest.approx({"ddp": 20, "pipeline": 40}[name], rel=0.25)
    for rank, facts in bare.facts.items():
        for key in ["loss"] if KIND == "cpu" else ["host_syncs", "device_mask"]:
            assert job.facts[rank][key] == facts[key]
        if KIND != "cpu":
            assert job.facts[rank]["peak_bytes"] == same_peak(facts["peak_bytes"], ddp_blocks=3 * (name == "ddp"))


@timing
def test_moving_averages_are_parameters_and_activations_that_the_allocator_kept_are_still_activations():
    (peak,) = rows(load(python("unmarked.py", "averaged", env=ON)), "peaks")
    assert (peak["iteration"], peak["parameter_bytes"]) == (4, 3 * 16 << 20)
    assert peak["activation_bytes"] >= 48 << 20  # each of 16 layers keeps 4 MiB
