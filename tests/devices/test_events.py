"""The event pool, graph capture, vendor ranges, and finding the device."""

import os

import pytest
from harness import (
    DEVICES,
    KIND,
    SIMULATED,
    median,
    needs_accelerator,
    needs_ascend,
    needs_cuda,
    needs_simulator,
    planted,
    python,
    rows,
    timing,
)

import rankprof

pytestmark = needs_accelerator


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    scenarios = ["pooled", "few_events", "far_ahead", "creeping_peak", "two_optimizers", *["markers"] * SIMULATED]
    scenarios += ["graph", "full_queue"] * (KIND == "cuda") + ["never_finishing"] * SIMULATED
    env = {"LD_PRELOAD": os.environ["DEVSIM_MSTX"]} if "DEVSIM_MSTX" in os.environ else {}
    return python("one_device.py", *scenarios, folder=tmp_path_factory.mktemp("one-device"), env=env)


def test_the_device_is_found_even_if_the_job_never_makes_it_current(job):
    (record,) = rankprof.load(job.folder / "unset-device").records
    assert (record.device, record.peak_bytes) == (job.facts[0]["device"], job.facts[0]["peak_bytes"])
    assert [iteration.device_ns is not None for iteration in record.iterations()] == [True] * 3
    if SIMULATED and KIND == "cuda":  # on Ascend, such a job makes a context on device 0 by itself
        assert job.facts[0]["device_mask"] == 1 << (DEVICES - 1)


@needs_simulator
def test_events_are_reused(job):
    early, late = job.facts[0]["live"]
    assert 0 < late <= early + 10


def test_when_events_run_low_whole_ring_passes_are_dropped_and_counted(job):
    run = rankprof.load(job.folder / "few-events")
    _, detail = next(run.records[0].details())
    steps = rows(run, "ring_steps", iteration=0)
    kept = len({row["ring_pass"] for row in steps})
    assert 0 < kept < 10
    of_passes = [row for row in detail.rows if row.kind != "part"]
    assert (len(steps), len(of_passes), detail.dropped) == (5 * kept, 11 * kept, 10 - kept)
    assert None not in [row["total_ms"] for row in steps] + run.table("iterations")["time_ms"]
    assert "for lack of device events" in job.stderr


@needs_simulator
def test_a_device_that_never_finishes_holds_up_neither_the_host_nor_the_end_and_takes_no_more_events(job):
    run, (early, late) = rankprof.load(job.folder / "never"), job.facts[0]["never_live"]
    assert (run.status, run.table("iterations")["time_ms"], late) == ("finished", [None] * 600, early)


@timing
def test_a_host_that_runs_too_far_ahead_loses_device_times_and_never_waits(job):
    times = rankprof.load(job.folder / "far-ahead").table("iterations")["time_ms"]
    assert [ms is None for ms in times] == [True] * 6 + [False] * 4
    assert not job.facts[0]["far_ahead_syncs"]
    assert "leave out 6 iterations whose device time could not be read" in job.stderr


@needs_simulator
def test_ranges_reach_the_vendors_library_when_markers_are_on_and_in_a_benchmark(job):
    ranges = job.facts[0]["ranges"]
    if KIND == "cuda":  # where the `nvtx` package is installed
        assert all("@rankprof" in each for each in ranges)
        assert [each for each in ranges if each.startswith("+") and each.endswith("=1")] == [
            "+step_1@rankprof=1",
            "+decode_iter_1@rankprof=1",
        ]
    assert [each.partition("@")[0] for each in ranges] == [
        *("+train_iter_0", "+a\\nspan", "+Identity forward", "-Identity forward"),
        *("+ring_fwd", "+step_0", "-step_0", "+step_1", "-step_1", "-ring_fwd", "-a\\nspan", "-train_iter_0"),
        *("+decode_measure", "+decode_iter_0", "-decode_iter_0", "+decode_iter_1", "-decode_iter_1", "-decode_measure"),
    ]


@needs_cuda
@needs_simulator
def test_without_the_nvtx_package_ranges_go_through_torch():
    source = """
        import sys, planted, rankprof, torch
        sys.modules["nvtx"] = None
        torch.ones(1, device=planted.start())
        with rankprof.profile("runs", markers=True), rankprof.iteration():
            pass
        planted.tell(ranges=planted.ranges())
    """
    assert python(source).facts[0]["ranges"] == ["+train_iter_0", "-train_iter_0"]


@needs_cuda
@timing
def test_a_graph_capture_is_not_spoilt_and_its_replays_are_timed(job):
    run = rankprof.load(job.folder / "graph")
    assert [row["time_ms"] for row in rows(run, "spans", name="captured")] == [None]
    assert median(run, "iterations", "time_ms", phase="train") == planted(10)


@needs_cuda
@timing
def test_other_threads_run_on_while_a_launch_waits_for_room_in_the_queue(job):
    assert job.facts[0]["blocked_s"] > 1
    assert job.facts[0]["longest_tick_s"] < 0.5
    (stacks,) = rankprof.load(job.folder / "full-queue").records[0].stacks("train", [3])
    assert sum(each.ns for each in stacks.samples if each.idle_ns == 0) > 1e9


def test_a_peak_that_creeps_up_is_exact_and_is_seldom_explained_anew(job):
    (peak,) = rows(rankprof.load(job.folder / "creeping"), "peaks")
    assert (peak["iteration"], peak["allocated_bytes"]) == (599, job.facts[0]["crept_to_bytes"])
    shares = [peak[f"{name}_bytes"] for name in ("parameter", "gradient", "optimizer", "activation", "other")]
    assert (shares[:3], sum(shares)) == ([4 * 2048 * 2049] * 3, peak["allocated_bytes"])
    assert peak["part"] in ("backward", "optimizer")
    assert job.facts[0]["breakdowns"] < 60


def test_a_peak_between_two_optimizers_steps_has_its_part(job):
    (peak,) = rows(rankprof.load(job.folder / "two-optimizers"), "peaks")
    assert (peak["part"], peak["module"]) == ("forward", "Hungry")


@needs_ascend
@pytest.mark.parametrize("first", ["rankprof", "torch_npu"])
def test_ascend_is_detected_when_it_answers_as_cuda(first):
    job = python(
        """
        import sys
        if sys.argv[1] == "rankprof":
            import rankprof.hooks.session
        import torch_npu, torch
        from torch_npu.contrib import transfer_to_npu
        import rankprof

        assert torch.cuda.is_available()
        torch.cuda.set_device(0)
        with rankprof.profile("runs"):
            for size in rankprof.iterate([1 << 22, 1, 1]):
                torch.empty(size, device="cuda")
                print(torch.cuda.max_memory_allocated())
                torch.cuda.reset_peak_memory_stats()
        """,
        first,
        env={"RANKPROF": 1},
    )
    (record,) = rankprof.load("runs").records
    assert (record.device, record.peak_bytes) == ("npu:0", int(job.stdout.split()[-3]))
