"""Collectives, DDP, FSDP and attention without a ring, on two ranks."""

import campaign
import harness
import pytest
import torch
from harness import (
    KIND,
    SIMULATED,
    needs_accelerator,
    needs_cuda,
    needs_simulator,
    planted,
    rows,
    same_peak,
    slow,
    slow_but_on_cuda,
    slow_on_ascend,
    timing,
    torchrun,
    unscaled,
)
from records import SHARED, needs_shared

import rankprof

pytestmark = pytest.mark.skipif(KIND != "cpu" and not SIMULATED, reason="plants its times in a simulated link's speed")
MODERN = torch.__version__ >= "2.6"
modern = pytest.mark.skipif(not MODERN, reason="this PyTorch hides these collectives, or lacks them on gloo")
WIRE_MS = 0 if KIND == "cpu" else 8
SCENARIOS = ["pipeline", "late_peer", "nameless", "recomputed", "switched_off", "ulysses"]
SCENARIOS += ["collectives", "functional"] * MODERN
SCENARIOS += ["few_events"] * (KIND != "cpu")
# These come last, since a backend keeps a finished model's buffers until its watchdog gets to them.
SCENARIOS += ["sharded", "accumulating"] * (KIND == "cuda") + ["synchronizing"] * (KIND != "cpu") + ["slow_backward"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    others = ["between_samples", "interrupted"] * MODERN  # they read rankprof's own counts, so a bare job lacks them
    return torchrun(2, "communication.py", *SCENARIOS, *others, folder=tmp_path_factory.mktemp("communication"))


def load(job, name):
    return rankprof.load(job.folder / name)


def medians(run, table, columns, **where):
    return [unscaled(run, table, column, **where) for column in columns.split()]


@modern
@timing
def test_a_collective_has_its_arrival_its_time_and_what_was_exposed(job):
    run, columns = load(job, "collectives"), "start_ms time_ms exposed_ms peer_ms wire_ms"
    for rank, late_ms in ((0, 20), (1, 0)):
        found = medians(run, "transfers", columns, rank=rank, kind="all_reduce")
        assert found == list(map(planted, (50 - late_ms, late_ms + WIRE_MS, late_ms + WIRE_MS, late_ms, WIRE_MS)))
        hidden = medians(run, "transfers", "time_ms exposed_ms", rank=rank, kind="all_gather")
        assert hidden == [planted(WIRE_MS), planted(0)]
        assert unscaled(run, "iterations", "work_ms", rank=rank) == planted(55 + 20 * rank)


@modern
@timing
def test_the_table_of_communication_has_each_kind_and_group_with_its_bandwidth(job):
    table = {row["kind"]: row for row in rows(load(job, "collectives"), "communication", rank=0)}
    floats = 1000 if KIND == "cpu" else 2_000_000
    assert {kind: (row["calls"], row["size_bytes"], row["group_ranks"]) for kind, row in table.items()} == {
        "broadcast": (2, 8, [0, 1]),
        "all_reduce": (1, 4 * floats, [0, 1]),
        "all_gather": (1, 8 * floats, [0, 1]),
    }
    if SIMULATED:
        assert table["all_reduce"]["gb_per_s"] == pytest.approx(1, rel=0.02)


@modern
@timing
def test_a_functional_collective_is_seen(job):
    run = load(job, "functional")
    assert unscaled(run, "transfers", "exposed_ms", rank=0, kind="all_reduce") == planted(20 + WIRE_MS)
    assert len(rows(run, "transfers", kind="all_reduce")) == 2 * 8


def assert_rank_1_is_slow(run, copying_ms=0):
    for rank in (0, 1):
        found = medians(run, "iterations", "work_ms waiting_ms", rank=rank)
        assert found == [planted(70 + 30 * rank), planted(30 * (1 - rank) + WIRE_MS + copying_ms)]


@timing
def test_the_rank_that_is_slow_in_backward_has_the_most_work_and_the_least_waiting(job):
    assert_rank_1_is_slow(load(job, "slow_backward"))


@modern
@timing
def test_ddps_buckets_are_seen_one_by_one(job):
    buckets = rows(load(job, "slow_backward"), "transfers", rank=1, kind="all_reduce", warmup=False)
    count = len([bucket for bucket in buckets if bucket["iteration"] == 5])
    assert count >= 2
    assert sum(bucket["size_bytes"] for bucket in buckets[-count:]) == 2 * 4 * ((1000 if KIND == "cpu" else 2e6) + 272)
    assert min(bucket["exposed_ms"] for bucket in buckets if bucket["size_bytes"] > 4000) == 0


@modern
@pytest.mark.parametrize(("name", "untapped"), [("between_samples", [3, 4, 5, 6, 7, 9, 10]), ("interrupted", [3, 4])])
def test_ranks_that_sample_different_iterations_count_ddps_buckets_alike(job, name, untapped):
    always, seldom = (facts[f"issued, interrupted: {name == 'interrupted'}"] for facts in job.facts.values())
    assert [each[1:] for each in always] == [each[1:] for each in seldom]
    assert [number for number, each in enumerate(seldom) if not each[0]] == untapped
    run = load(job, name)
    first, second = ([row["sequence"] for row in rows(run, "transfers", rank=rank, iteration=8)] for rank in (0, 1))
    assert (first, len(first) > 3) == (second, True)


@needs_cuda
@timing
def test_with_one_work_queue_ddp_and_other_streams_keep_their_overlap():
    job = torchrun(2, "communication.py", "slow_backward", "on_another_stream", env={"CUDA_DEVICE_MAX_CONNECTIONS": 1})
    assert unscaled(load(job, "on_another_stream"), "iterations", "time_ms") == planted(50)
    assert any("looks like work" in note for note in campaign.report(job.folder / "on_another_stream")["notes"])
    # With the reductions' ends unseen, the wait runs on until DDP has copied the last bucket out.
    assert_rank_1_is_slow(load(job, "slow_backward"), copying_ms=0.4)


@needs_cuda
@timing
def test_the_replay_waits_for_fsdps_streams(job):
    replay = campaign.report(job.folder / "accumulating")["replay"]
    assert replay["replayed_ms"] == pytest.approx(replay["measured_ms"], rel=0.08)


@needs_accelerator
@timing
def test_synchronising_the_device_is_a_wait_for_the_transfers_in_flight(job):
    (finding,) = campaign.report(job.folder / "synchronizing")["findings"]
    assert (finding["kind"], finding["ranks"]) == ("slow_rank", [1])
    assert finding["slowdown"] == pytest.approx(88 / 68, rel=0.05)


@needs_cuda
@timing
def test_waiting_for_fsdps_streams_is_not_work(job):
    run = load(job, "sharded")
    assert [unscaled(run, "iterations", "work_ms", rank=rank) for rank in (0, 1)] == [planted(50), planted(70)]
    assert unscaled(run, "transfers", "exposed_ms", rank=0, kind="all_gather") == planted(20)


def test_pipeline_traffic_is_recorded_and_never_taken_for_a_ring(job):
    run = load(job, "pipeline")
    assert run.table("ring_steps")["step"] == []
    assert [len(rows(run, "transfers", rank=0, iteration=3, kind=kind)) for kind in ("send", "recv")] == [7, 7]


@timing
def test_a_steps_comm_is_split_into_waiting_for_the_peer_and_the_wire(job):
    run, columns = load(job, "late_peer"), "comm_ms peer_ms wire_ms"
    assert medians(run, "ring_steps", columns, rank=0, step=0) == list(map(planted, (20 + WIRE_MS, 20, WIRE_MS)))
    assert medians(run, "ring_steps", columns, rank=1, step=0) == list(map(planted, (WIRE_MS, 0, WIRE_MS)))
    assert medians(run, "ring_steps", "comm_ms compute_ms", rank=0, step=1) == [0, planted(5)]


def test_a_ring_is_found_by_what_it_does_whatever_its_name(job):
    assert [row["step"] for row in rows(load(job, "nameless"), "ring_steps", rank=0, iteration=2)] == [0, 1, 2, 3]


@needs_accelerator
def test_when_events_run_low_passes_are_dropped_whole_and_waiting_is_unknown(job):
    run = load(job, "few_events")
    steps = rows(run, "ring_steps", rank=0, iteration=0)
    assert 0 < len(steps) < 4 * 20
    assert [row["step"] for row in steps] == [0, 1, 2, 3] * (len(steps) // 4)
    assert None not in [row[name] for row in steps for name in ("comm_ms", "compute_ms", "wait_ms", "total_ms")]
    assert [(row["time_ms"] > 0, row["waiting_ms"]) for row in rows(run, "iterations", rank=0)] == [(True, None)] * 2


def test_recomputed_passes_are_counted_apart(job):
    steps = rows(load(job, "recomputed"), "ring_steps", rank=0, iteration=2)
    assert [(row["recomputed"], row["step"]) for row in steps] == [(False, 0), (False, 1), (True, 0), (True, 1)]


def test_with_rings_turned_off_the_transfers_are_still_recorded(job):
    run = load(job, "switched_off")
    assert (run.table("ring_steps")["step"], len(rows(run, "transfers", kind="send"))) == ([], 2 * 8)


@timing
def test_all_to_all_attention_gets_comm_compute_and_wait(job):
    run = load(job, "ulysses")
    assert len(rows(run, "ring_steps", method="all_to_all", recomputed=False)) == len(rows(run, "ring_steps")) == 32
    for direction, compute_ms in (("fwd", 10), ("bwd", 20)):
        found = medians(run, "ring_steps", "comm_ms compute_ms wait_ms", direction=direction)
        # Swapping copies the tensors, which takes a simulated device some time too.
        assert found == [planted(2 * WIRE_MS), pytest.approx(compute_ms + 2, abs=4), planted(2 * WIRE_MS)]


@needs_accelerator
@timing
@slow_on_ascend
def test_no_tensor_is_freed_earlier_or_later_and_no_synchronisation_is_added(job):
    for rank, bare in torchrun(2, "communication.py", *SCENARIOS, env={"RANKPROF": 0}).facts.items():
        syncs, peak_bytes = bare["slow_backward"]
        assert {name: job.facts[rank][name] for name in bare} == {
            **bare,
            "slow_backward": [syncs, same_peak(peak_bytes, ddp_blocks=16)],
        }


@needs_shared
@needs_simulator
@slow_but_on_cuda
@timing
@slow
def test_the_shared_ring_runs_unmodified_and_gives_the_worked_case():
    job = torchrun(4, SHARED / "jobs/ring.py", "--iterations=12", env={"RANKPROF": 1})
    run = rankprof.load("rankprof-runs")
    worked = {
        "fwd": [(None, 10, None, None), (30, 10, 20, 30), (30, 10, 20, 30), (0, 10, 0, 10)],
        "bwd": [(60, 20, 10, 30), (90, 20, 40, 60), (90, 20, 40, 60), (30, 20, 40, 60)],
    }
    for direction, steps in worked.items():
        for step, times in enumerate(steps):
            found = medians(run, "ring_steps", "comm_ms compute_ms wait_ms total_ms", direction=direction, step=step)
            assert [ms for ms, known in zip(found, times) if known is not None] == [
                planted(ms) for ms in times if ms is not None
            ], (direction, step)
    assert [facts["host_syncs"] for facts in job.facts.values()] == [2 + 12] * 4  # its own: `to`, and each `item`


@needs_shared
@slow_but_on_cuda
@timing
@slow
def test_the_shared_ddp_job_shows_the_rank_that_is_slow_in_backward():
    torchrun(2, SHARED / "jobs/ddp.py", "--iterations=10", "--slow-rank=1", env={"RANKPROF": 1})
    run = rankprof.load("rankprof-runs")
    work, waiting = (
        [harness.median(run, "iterations", name, rank=rank) for rank in (0, 1)] for name in ("work_ms", "waiting_ms")
    )
    assert [work[1] - work[0], waiting[0] - waiting[1]] == [planted(30, "cpu")] * 2


@timing
@slow_on_ascend
def test_a_collective_that_nothing_hides_is_named_with_its_line():
    source = """import planted, torch, torch.distributed as dist
device = planted.start()
model, small, large = planted.Block(5, 10).to(device), *(torch.zeros(size, device=device) for size in (4, 1 << 24))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(12):
    model(torch.ones(4, 16, device=device)).sum().backward()
    dist.all_reduce(small)
    dist.all_reduce(large)
    dist.all_reduce(small)
    optimizer.step()
planted.finish()
"""
    torchrun(2, source, env={"RANKPROF": 1})
    finding = campaign.report("rankprof-runs")["findings"][0]
    assert (finding["kind"], finding["location"]["line"]) == ("exposed_communication", 8)
