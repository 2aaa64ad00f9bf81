"""Planted compute and transfer times come back as ring steps."""

import json
import statistics

import pytest
from harness import (
    KIND,
    SIMULATED,
    median,
    needs_accelerator,
    needs_ascend,
    needs_cuda,
    needs_simulator,
    planted,
    rows,
    slow_on_ascend,
    timing,
    torchrun,
)

import rankprof
from rankprof.schema import TRANSFER, WAIT

TIMES = "comm_ms", "compute_ms", "wait_ms", "total_ms"
# Four ranks, 10 ms of computation and 30 ms transfers. One communicator carries one transfer at a time, so in
# backward the keys and values queue behind the gradient.
EXPOSED = {
    "fwd": [(30, 10, 20, 30), (30, 10, 20, 30), (30, 10, 20, 30), (0, 10, 0, 10)],
    "bwd": [(60, 20, 10, 30), (90, 20, 40, 60), (90, 20, 40, 60), (30, 20, 40, 60)],
}
# 20 ms of computation and 8 ms transfers. Only the last gradient has nothing to hide behind.
HIDDEN = {
    "fwd": [(8, 20, 0, 20), (8, 20, 0, 20), (8, 20, 0, 20), (0, 20, 0, 20)],
    "bwd": [(16, 40, 0, 40), (24, 40, 0, 40), (24, 40, 0, 40), (8, 40, 8, 48)],
}


def ring_job(factory, ranks, *cases, **env):
    return torchrun(ranks, "ring.py", *cases, folder=factory.mktemp("ring"), env=env)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return ring_job(tmp_path_factory, 4, "exposed", "hidden", "causal", "exposed-auto", "hidden-auto")


@pytest.fixture(scope="module")
def one_queue(tmp_path_factory):
    return ring_job(
        tmp_path_factory, 4, "exposed", "hidden", "cold", "exposed-auto", "hidden-auto", CUDA_DEVICE_MAX_CONNECTIONS=1
    )


def assert_steps(job, case, expected, times=TIMES):
    run, wrong = rankprof.load(job.folder / case), []
    for direction, steps in expected.items():
        assert {row["step"] for row in rows(run, "ring_steps", direction=direction)} == set(range(len(steps)))
        for step, planted_ms in enumerate(steps):
            for name, ms in zip(TIMES, planted_ms):
                if name not in times:
                    continue
                if KIND == "cpu":
                    error = error_against_the_stopwatch(job, run, case, direction, step, name)
                    if ms + error != planted(ms):
                        wrong.append(f"{direction} step {step} {name} is {error} from the stopwatch")
                    continue
                for rank, facts in job.facts.items():
                    found = median(run, "ring_steps", name, direction=direction, step=step, rank=rank)
                    if found != planted(ms * facts[case]["scale"]):
                        wrong.append(f"rank {rank} {direction} step {step} {name}: {found}, not {ms}")
    assert not wrong


def error_against_the_stopwatch(job, run, case, direction, step, name):
    errors = []
    for rank, facts in job.facts.items():
        true = facts[case]["stopwatch"][f"{direction} {step}"]
        found = rows(run, "ring_steps", rank=rank, direction=direction, step=step, warmup=False)
        assert len(found) == len(true)
        errors += [row[name] - each[name] for row, each in zip(found, true)]
    return statistics.median(errors)


@pytest.mark.parametrize("case", ["exposed", "exposed-auto"])
@timing
def test_exposed_transfers_show_as_waiting_on_the_device(job, case):
    assert_steps(job, case, EXPOSED)


@pytest.mark.parametrize("case", ["hidden", "hidden-auto"])
@timing
def test_hidden_transfers_keep_their_comm_and_show_no_waiting(job, case):
    assert_steps(job, case, HIDDEN)


def test_with_no_markers_the_payloads_bytes_and_peers_are_the_same_and_no_block_is_invented(job):
    marked, found = (
        json.loads((job.folder / case / "rankprof-latest/ring_attention_profile.json").read_text())
        for case in ("exposed", "exposed-auto")
    )
    assert list(found) == list(marked)
    for key in ("rank_1_fwd", "rank_1_bwd"):
        unknown = {"computation_list": None, "fine_grained_parts_list": None}
        assert found[key] == [{**step, **unknown} for step in marked[key]]
    assert "gives no blocks" in job.stderr
    step = rows(rankprof.load(job.folder / "exposed-auto"), "ring_steps", rank=1, direction="bwd", step=1)[-1]
    assert (step["size_bytes"], step["peers"]) == (2 * job.facts[1]["exposed"]["size_bytes"], [0, 2])


@needs_accelerator
@timing
def test_comm_is_split_into_the_wire_and_what_queued_behind_it(job):
    run, scale = rankprof.load(job.folder / "exposed-auto"), job.facts[0]["exposed-auto"]["scale"]
    found = [median(run, "ring_steps", name, direction="bwd", step=1) for name in ("peer_ms", "wire_ms")]
    assert found == [planted(0), planted(60 * scale)]


@timing
def test_early_ranks_of_a_causal_ring_compute_nothing_in_later_steps(job):
    run = rankprof.load(job.folder / "causal")
    for rank, facts in job.facts.items():
        for step in range(4):
            found = median(run, "ring_steps", "compute_ms", rank=rank, direction="fwd", step=step)
            assert found == (planted(20 * facts["causal"]["scale"]) if step <= rank else 0)


def test_the_export_holds_each_steps_mean_and_the_schedule(job):
    run = rankprof.load(job.folder / "exposed")
    exported = json.loads((job.folder / "exposed/rankprof-latest/ring_attention_profile.json").read_text())
    assert len(exported) == 4 * 2 * (1 + 4 * 4)
    for name in TIMES:
        mean_ms = statistics.mean(
            row[name] for row in rows(run, "ring_steps", rank=2, direction="bwd", step=1, warmup=False)
        )
        assert exported[f"rank_2_bwd_{name[:-3]}_time_step_001(second)"] == pytest.approx(mean_ms / 1e3, abs=6e-6)
    assert exported["rank_1_fwd_comm_time_step_003(second)"] == 0
    assert [list(step.values()) for step in exported["rank_0_fwd"]] == [
        *([[["kv", 1]], [[0, step]], [[["kv"], 1]]] for step in range(3)),
        [[], [[0, 3]], [[[], 1]]],
    ]
    assert exported["rank_0_bwd"][1] == {
        "communication_list": [["kv", 1], ["dkv", 1]],
        "computation_list": [[0, 1]],
        "fine_grained_parts_list": [[["kv"], 1], [["dkv"], 0]],
    }


def assert_transfers_match(job, case):
    halves = {"send": set(), "recv": set()}
    for record in rankprof.load(job.folder / case).records:
        for _, detail in record.details():
            for row in detail.rows:
                if row.kind == TRANSFER and row.name in halves:
                    ends = (record.rank, row.peer) if row.name == "send" else (row.peer, record.rank)
                    halves[row.name].add((row.group, *ends, row.sequence, row.size_bytes, row.payload))
                    assert (ends[0] + 1) % len(job.facts) == ends[1]
                    assert row.size_bytes == job.facts[0][case]["size_bytes"]
                elif row.kind == WAIT and row.transfer is not None:
                    assert detail.rows[row.transfer].kind == TRANSFER
    assert len(halves["recv"]) == 9 * len(job.facts) * (3 * len(job.facts) - 2)
    if KIND != "cpu":  # there other threads' transfers take sequence numbers too
        assert halves["send"] == halves["recv"]


def test_both_ends_of_a_transfer_record_the_same_group_sequence_and_size(job):
    assert_transfers_match(job, "exposed")


@needs_simulator
def test_no_host_synchronisation_is_added_and_no_other_device_is_touched(job):
    for rank, facts in job.facts.items():
        assert facts["device_mask"] == 1 << rank
        for case in ("exposed", "hidden", "causal", "exposed-auto", "hidden-auto"):
            assert facts[case]["syncs_per_iteration"] == facts[f"{case} bare"]["syncs_per_iteration"] == 1


@needs_accelerator
def test_the_peak_is_the_allocators_and_the_same_as_without_rankprof(job):
    for record in rankprof.load(job.folder / "exposed").records:
        facts = job.facts[record.rank]
        assert record.peak_bytes == facts["exposed"]["peak_bytes"] == facts["exposed bare"]["peak_bytes"]


@needs_cuda
@pytest.mark.parametrize("case", ["exposed", "hidden", "exposed-auto", "hidden-auto"])
@timing
def test_with_one_work_queue_compute_wait_and_total_are_the_jobs_own(one_queue, case):
    # The job itself loses overlap in backward, where the computation queues behind two transfers.
    queued = {"fwd": HIDDEN["fwd"], "bwd": [(0, 40, 0, 40), (0, 40, 8, 48), (0, 40, 8, 48), (0, 40, 8, 48)]}
    assert_steps(one_queue, case, EXPOSED if case.startswith("exposed") else queued, TIMES[1:])


@needs_cuda
@timing
def test_with_one_work_queue_and_an_idle_device_the_time_to_issue_is_not_computation(one_queue):
    assert_steps(one_queue, "cold", EXPOSED, ["compute_ms"])


@needs_cuda
@timing
def test_with_one_work_queue_comm_is_given_only_where_the_job_waited(one_queue):
    assert_steps(one_queue, "exposed", {"fwd": EXPOSED["fwd"]})
    exported = json.loads((one_queue.folder / "hidden/rankprof-latest/ring_attention_profile.json").read_text())
    assert "rank_0_fwd_comm_time_step_001(second)" not in exported
    assert "rank_0_fwd_wait_time_step_001(second)" in exported
    assert "comm is known only where the job had to wait" in one_queue.stderr


@needs_accelerator
@slow_on_ascend
@timing
def test_with_blocking_waits_computation_keeps_its_overlap_and_comm_is_right_or_left_out(tmp_path_factory):
    job = ring_job(tmp_path_factory, 2, "hidden", TORCH_NCCL_BLOCKING_WAIT=1, HCCL_BLOCKING_WAIT=1)
    run, scale = rankprof.load(job.folder / "hidden"), job.facts[0]["hidden"]["scale"]
    for name in ("compute_ms", "total_ms"):
        assert median(run, "ring_steps", name, rank=0, direction="bwd", step=0) == planted(40 * scale)
    if KIND == "npu":  # HCCL says which stream carries a transfer, so we need no wait to see its end
        comm_ms = median(run, "ring_steps", "comm_ms", direction="fwd", step=0)
        assert comm_ms == pytest.approx(8 * scale, rel=0.25)  # hosts that block post a transfer a little apart
        return
    assert {row["comm_ms"] for row in rows(run, "ring_steps", direction="fwd", step=0)} == {None}
    assert "with blocking waits, the end of a transfer cannot be seen" in job.stderr


@needs_ascend
@pytest.mark.skipif(not SIMULATED, reason="real hardware takes the route that its CANN gives it")
@slow_on_ascend
@timing
def test_batches_that_go_straight_to_hccl_are_seen(tmp_path_factory):
    job = ring_job(tmp_path_factory, 4, "exposed-auto", DEVSIM_CANN="8.2.0")
    assert_steps(job, "exposed-auto", EXPOSED)
    assert_transfers_match(job, "exposed-auto")
