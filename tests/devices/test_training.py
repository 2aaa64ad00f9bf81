"""Iterations, spans, modules, memory and barriers on two ranks, whose only process group is the device's own."""

import csv
import statistics

import pytest
from harness import (
    KIND,
    median,
    needs_accelerator,
    needs_cuda,
    needs_simulator,
    planted,
    rows,
    timing,
    torchrun,
    unscaled,
)

import rankprof

MIB = 1 << 20


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    scenarios = "times", "recomputation", "nested", "threads", "resets", "hidden_peak", "barriers", "benchmark"
    return torchrun(2, "training.py", *scenarios, folder=tmp_path_factory.mktemp("training"))


def load(job, name):
    return rankprof.load(job.folder / name)


def exported(job, name, file):
    return (job.folder / name / "rankprof-latest" / file).read_text()


def peaks(job, name):
    return [float(row["peak_memory_mb"]) for row in csv.DictReader(exported(job, name, "peak_memory.csv").splitlines())]


def test_a_profile_that_starts_before_the_device_and_the_group_finds_both(job):
    run = load(job, "early")
    assert [(record.rank, record.device) for record in run.records] == [
        (rank, "cpu" if KIND == "cpu" else f"{KIND}:{rank}") for rank in (0, 1)
    ]
    assert (run.world_size, run.status, run.config) == (2, "finished", "world2")


def test_every_rank_reports_its_own_peak_with_warmup_included(job):
    first, last = peaks(job, "early")
    assert last - first == pytest.approx(96, abs=8 if KIND == "cpu" else 0)
    if KIND != "cpu":
        assert [first * MIB, last * MIB] == [facts["early_peak"] for facts in job.facts.values()]


@timing
def test_iterations_and_spans_take_the_devices_time(job):
    run = load(job, "times")
    for rank in (0, 1):
        assert unscaled(run, "iterations", "time_ms", rank=rank) == planted(60 + 10 * rank)
        assert unscaled(run, "spans", "time_ms", rank=rank, name="outer", parent=None) == planted(10 + 10 * rank)
        assert unscaled(run, "spans", "time_ms", rank=rank, name="inner", parent="outer") == planted(6 + 10 * rank)
        assert unscaled(run, "spans", "start_ms", rank=rank, name="inner") == planted(19)
    assert len(rows(run, "iterations", warmup=False)) == 2 * 10


def test_the_exports_give_the_slowest_rank(job):
    run = load(job, "times")
    by_rank = [[row["time_ms"] for row in rows(run, "iterations", rank=rank, warmup=False)] for rank in (0, 1)]
    lines = exported(job, "times", "timings_pp1_world2_summary.txt").splitlines()
    assert lines[5:15] == [f"  iter_{number}\t{max(pair):.4f}" for number, pair in enumerate(zip(*by_rank))]
    assert "barrier" not in lines[1]
    summary_ms = float(exported(job, "times", "step_time_summary.csv").split(",")[-1])
    assert summary_ms == pytest.approx(max(map(statistics.mean, by_rank)), abs=1e-6)


def module_times(run, module):
    columns = "calls", "forward_ms", "backward_ms", "recompute_ms"
    return [unscaled(run, "modules", column, module=module) for column in columns]


@timing
def test_watched_modules_get_their_forward_and_backward(job):
    run = load(job, "times")
    assert module_times(run, "Model") == [1, planted(15), planted(35), 0]
    assert module_times(run, "Model.first") == [1, planted(10), planted(20), 0]
    assert module_times(run, "Model.second") == [1, planted(5), planted(15), 0]


@pytest.mark.parametrize("reentrant", [True, False])
@timing
def test_recomputation_is_apart_from_forward_and_backward_at_any_depth(job, reentrant):
    shallow, deep = (load(job, f"recomputation-{reentrant}-{depth}") for depth in (0, 1))
    for run in (shallow, deep):
        assert module_times(run, "Model") == [1, planted(15), planted(35), planted(10)]
    assert module_times(deep, "Model.first") == [1, planted(10), planted(20), planted(10)]
    assert module_times(deep, "Model.second") == [1, planted(5), planted(15), 0]


@timing
def test_iterations_of_other_phases_do_not_inflate_the_one_around_them(job):
    run = load(job, "nested")
    found = [unscaled(run, "iterations", "time_ms", phase=phase) for phase in ("train", "eval", "decode")]
    assert found == [planted(20), planted(12), planted(8)]


@timing
def test_a_span_on_another_thread_has_its_host_time(job):
    run = load(job, "threads")
    assert median(run, "spans", "host_ms", name="prefetch") == planted(10, "cpu")
    if KIND != "cpu":
        assert set(run.table("spans")["time_ms"]) == {None}


@needs_simulator
def test_no_host_synchronisation_is_added_and_no_other_device_is_touched(job):
    assert [(facts["added_syncs"], facts["device_mask"]) for facts in job.facts.values()] == [(0, 1), (0, 2)]


@needs_accelerator
def test_a_job_that_resets_the_peak_counter_sees_what_it_would_and_we_lose_no_peak(job):
    assert len(peaks(job, "resets")) == 2
    for peak_mib, facts in zip(peaks(job, "resets"), job.facts.values()):
        readings = facts["counter_readings"]
        assert readings["profiled"] == readings["bare"]
        assert peak_mib * MIB == max(readings["bare"]) >= readings["bare"][-1] + 30 * MIB


def test_a_peak_that_an_earlier_profile_hides_is_left_out(job):
    assert set(load(job, "hidden-peak").table("memory")["peak_bytes"]) == {None}
    assert not (job.folder / "hidden-peak/rankprof-latest/peak_memory.csv").exists()
    assert "run one process per config" in job.stderr


@timing
def test_barriers_keep_a_late_ranks_delay_out_of_every_ranks_time(job):
    run = load(job, "barriers")
    assert set(run.table("iterations")["gated"]) == {True}
    # The devices are idle after a barrier, so these times hold the hosts' noise.
    for rank in (0, 1):
        assert median(run, "iterations", "time_ms", rank=rank, phase="train") == planted(30 + 20 * rank, "cpu")
        assert median(run, "iterations", "time_ms", rank=rank, phase="joined") == pytest.approx(20, abs=15)
    assert "barriers gate to slowest" in exported(job, "barriers", "timings_pp1_world2_summary.txt")


@timing
def test_benchmark_gives_every_rank_the_slowest_ranks_times_with_or_without_a_profile(job):
    assert job.facts[0]["benchmark"] == job.facts[1]["benchmark"]
    for times in job.facts[0]["benchmark"].values():
        assert len(times) == 7
        assert statistics.median(times) == planted(40, "cpu")
    assert job.facts[0]["calls"] == 3 + 7


def test_benchmark_returns_the_figures_of_the_timings_file(job):
    lines = exported(job, "benchmark", "timings_pp1_world2_summary.txt").splitlines()
    assert lines[:2] == [
        "# world_size=2 pp_size=1 dtype=bf16",
        "# 'slow' = max over ranks per iter (true wall-clock; barriers gate to slowest)",
    ]
    returned = job.facts[0]["benchmark"]["inside"]
    assert lines[4:-3] == [
        "[decode] slowest-rank per iter (ms):",
        *(f"  iter_{number}\t{ms:.4f}" for number, ms in enumerate(returned)),
    ]


@needs_cuda
@needs_simulator
def test_benchmark_starts_and_stops_the_vendors_profiler_once(job):
    assert job.facts[0]["profiler"] == [[0, 0], [1, 1]]
