"""Real ring libraries, unmodified, on four ranks. Only their fused kernels are stood in for."""

import json
import os
from pathlib import Path

import pytest
from harness import JOBS, environment, median, rows, run_in, torchrun_command

import rankprof

KERNEL_MS = 10
RING = {("ring", "fwd"): 4, ("ring", "bwd"): 4}
SWAPS = {("all_to_all", "fwd"): 1, ("all_to_all", "bwd"): 1}
# The steps of each kind of pass.
STEPS = {
    "flash_rings": {
        **dict.fromkeys(("ring", "zigzag", "stripe"), RING),
        "llama3": {("all_gather", "fwd"): 2, ("all_gather", "bwd"): 2},
    },
    "yunchang_usp": {"ulysses2_ring2": {**dict.fromkeys(RING, 2), **SWAPS}, "ulysses1_ring4": RING, "ulysses": SWAPS},
    "torch_context_parallel": {"alltoall": RING, "allgather": {("all_gather", "fwd"): 4, ("all_gather", "bwd"): 4}},
    "mindspeed_rings": dict.fromkeys(("single", "double", "single_overlap"), RING),
}
IN_TURN = [[[0, step]] for step in range(4)]
# Rank 1's blocks in forward and backward.
BLOCKS = {
    **dict.fromkeys(("ring", "ulysses1_ring4"), [[*IN_TURN[:2], [], []]] * 2),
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
def test_steps_are_found_and_results_are_bit_identical(library, name, simulator):
    if library == "mindspeed_rings" and not {"MINDSPEED_DIR", "MEGATRON_LM_DIR"} <= set(os.environ):
        pytest.skip("MINDSPEED_DIR and MEGATRON_LM_DIR must name source checkouts")
    path = [JOBS] if name == "mindspeed" else [JOBS, environment("frameworks").parent / "ring-libraries"]
    env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "KERNEL_MS": KERNEL_MS}
    job = run_in(name, ["python", *torchrun_command(4)[1:], JOBS / "rings/compare.py", library], simulator, env)
    for case, expected in STEPS[library].items():
        assert all(facts[case][0] == facts[case][1] for facts in job.facts.values())
        run = rankprof.load(case)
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
                assert median(run, "ring_steps", "comm_ms", **where) >= 0
        if case in BLOCKS:
            exported = json.loads(Path(case, "rankprof-latest/ring_attention_profile.json").read_text())
            blocks = [[step["computation_list"] for step in exported[f"rank_1_{way}"]] for way in ("fwd", "bwd")]
            assert blocks == BLOCKS[case], case
