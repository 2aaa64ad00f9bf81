"""Real ring libraries, unmodified, on four ranks. Only their fused kernels are stood in for."""

import json
import os

import pytest
from harness import JOBS, csv_values, environment, exported, median, rows, run_in, torchrun_command

import rankprof

KERNEL_MS = 10
LABEL = "dp1-tp1-pp1-cp4-noRC"
FORMATS = {"step_time_summary.csv", "timings_pp1_world4_summary.txt", "ring_attention_profile.json"}
RING = {("ring", "fwd"): 4, ("ring", "bwd"): 4}
SWAPS = {("all_to_all", "fwd"): 1, ("all_to_all", "bwd"): 1}
# The steps of each kind of pass.
STEPS = {
    "flash_rings": {
        **dict.fromkeys(("ring", "zigzag", "stripe"), RING),
        "llama3": {("all_gather", "fwd"): 2, ("all_gather", "bwd"): 2},
    },
    "yunchang_usp": {
        "ulysses2_ring2": {**dict.fromkeys(RING, 2), **SWAPS},
        "ulysses1_ring4": RING,
        "ulysses": SWAPS,
        "plain_torch": {("ring", "fwd"): 4},
    },
    "torch_context_parallel": {"alltoall": RING, "allgather": {("all_gather", "fwd"): 4, ("all_gather", "bwd"): 4}},
    "mindspeed_rings": dict.fromkeys(("single", "double", "single_overlap"), RING),
}
IN_TURN = [[[0, step]] for step in range(4)]
# Rank 1's blocks in forward and backward.
BLOCKS = {
    **dict.fromkeys(("ring", "ulysses1_ring4"), [[*IN_TURN[:2], [], []]] * 2),
    "plain_torch": [[*IN_TURN[:2], [], []]],
    **dict.fromkeys(("zigzag", "stripe", "alltoall", "allgather"), [IN_TURN] * 2),
    **{case: [IN_TURN, IN_TURN[::-1]] for case in ("single", "single_overlap")},
    "double": [[None] * 4] * 2,
}


@pytest.mark.parametrize(
    ("library", "name", "simulator"),
    [
        *[(library, "cpu", None) for library in STEPS],
        *[(library, "cuda", "cuda") for library in STEPS if library != "mindspeed_rings"],
        ("mindspeed_rings", "mindspeed", "ascend"),
    ],
)
def test_steps_are_found_and_results_on_the_cpu_are_bit_identical(library, name, simulator):
    if library == "mindspeed_rings" and not {"MINDSPEED_DIR", "MEGATRON_LM_DIR"} <= set(os.environ):
        pytest.skip("MINDSPEED_DIR and MEGATRON_LM_DIR must name source checkouts")
    path = [JOBS] if name == "mindspeed" else [JOBS, environment("frameworks").parent / "ring-libraries"]
    env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "KERNEL_MS": KERNEL_MS}
    job = run_in(name, ["python", *torchrun_command(4)[1:], JOBS / "rings/compare.py", library], simulator, env)
    # A process has one peak counter, so the first case's peak hides the others'.
    assert len(csv_values(next(iter(job.facts[0])), "peak_memory.csv")) == 4
    for case, expected in STEPS[library].items():
        if simulator is None:  # a simulated device does no arithmetic
            assert [facts[case][0] == facts[case][1] is not None for facts in job.facts.values()] == [True] * 4
        run = rankprof.load(case)
        assert (run.config, set(exported(case)) >= FORMATS) == (LABEL, True), case
        for rank in range(4):
            steps = [(row["method"], row["direction"]) for row in rows(run, "ring_steps", rank=rank, iteration=4)]
            assert {kind: steps.count(kind) for kind in steps} == expected, (case, rank)
        # The last rank computes in every step. Each step holds one kernel, and what the host adds to it.
        for (method, direction), count in expected.items():
            kernel_ms = KERNEL_MS * (1 if direction == "fwd" else 2)
            for step in range(count):
                where = {"rank": 3, "method": method, "direction": direction, "step": step}
                compute_ms = median(run, "ring_steps", "compute_ms", **where)
                assert compute_ms >= kernel_ms * 0.99, (case, where)
                assert median(run, "ring_steps", "total_ms", **where) >= compute_ms
            assert median(run, "ring_steps", "comm_ms", **{**where, "step": 0}) > 0
        if case in BLOCKS:
            profile = json.loads(exported(case)["ring_attention_profile.json"])
            blocks = [
                [step["computation_list"] for step in profile[f"rank_1_{way}"]]
                for way in ("fwd", "bwd")[: len(BLOCKS[case])]
            ]
            assert blocks == BLOCKS[case], case


# For each kind of pass: comm, compute, wait and total in each step, with transfers of 30 ms.
EXPOSED = {"fwd": [30, 10, 20, 30], "bwd": [30, 20, 10, 30]}
LAST = [0, 10, 0, 10]
TRANSFORMER_ENGINE = {
    "te_p2p": {("ring", "fwd"): [*[EXPOSED["fwd"]] * 3, LAST], ("ring", "bwd"): [EXPOSED["bwd"]] * 4},
    "te_a2a_p2p": {
        ("ring", "fwd"): [EXPOSED["fwd"], LAST],
        ("ring", "bwd"): [EXPOSED["bwd"]] * 2,
        ("all_to_all", "fwd"): [[120, 40, 120, 160]],
        ("all_to_all", "bwd"): [[120, 60, 120, 180]],
    },
    "te_a2a": {("all_to_all", "fwd"): [[120, 10, 120, 130]], ("all_to_all", "bwd"): [[120, 20, 120, 140]]},
    "te_all_gather": {("all_gather", "fwd"): [[60, 10, 60, 70]], ("all_gather", "bwd"): [[120, 20, 120, 140]]},
}


def test_transformer_engines_steps_have_their_true_times_however_far_the_host_leads():
    path = os.pathsep.join(map(str, [JOBS, environment("frameworks-cuda").parent / "transformer-engine"]))
    command = ["python", *torchrun_command(4)[1:], JOBS / "rings/compare.py", "transformer_engine_rings"]
    run_in("cuda", command, "cuda", {"PYTHONPATH": path, "KERNEL_MS": KERNEL_MS, "DEVSIM_LINK_LATENCY_US": 30_000})
    assert len(csv_values("te_p2p", "peak_memory.csv")) == 4
    for case, expected in TRANSFORMER_ENGINE.items():
        run = rankprof.load(case)
        assert (run.config, set(exported(case)) >= FORMATS) == (LABEL, True)
        assert len(rows(run, "ring_steps", rank=3, iteration=4)) == sum(map(len, expected.values()))
        for (method, direction), steps in expected.items():
            for step, times_ms in enumerate(steps):
                where = {"rank": 3, "method": method, "direction": direction, "step": step}
                found = [
                    median(run, "ring_steps", f"{name}_ms", **where) for name in ("comm", "compute", "wait", "total")
                ]
                assert found == pytest.approx(times_ms, abs=1.5), (case, where)
