"""The cases of `rankprof demo --case`: one for each kind of finding, and named after it. `faults.py` has their jobs."""

from __future__ import annotations

from typing import NamedTuple


class Case(NamedTuple):
    fault: str  # what its job does wrong
    ranks: int = 2
    fails: bool = False  # its job ends in an error
    needs_accelerators: bool = False  # the others always run on the CPU


CASES = {
    "slow_rank": Case("rank 2 takes longer in backward", ranks=4),
    "slow_stage": Case("the last stage of a pipeline has twice the work of the others", ranks=3),
    "slow_link": Case("the connection from rank 1 to rank 2 is throttled", ranks=4),
    "uneven_work": Case("batches have random lengths"),
    "uneven_generation": Case("the ranks take turns to generate a long answer"),
    "ring_imbalance": Case("causal ring attention gives each rank one block of the sequence", ranks=4),
    "expert_imbalance": Case("a router sends most tokens to the experts of rank 1"),
    "pipeline_bubble": Case("a pipeline of three stages has only two micro-batches", ranks=3),
    "exposed_communication": Case("a large all-reduce overlaps with nothing"),
    "extra_communication": Case("gradients are accumulated without no_sync()"),
    "data_loading": Case("the dataset is slow, and the DataLoader has no workers"),
    "host_bound": Case("the loop waits for a logger after every step"),
    "device_sync": Case("every layer reads a value back with .item()", ranks=1, needs_accelerators=True),
    "recompilation": Case("the input of a compiled function keeps changing its shape", ranks=1),
    "spike": Case("every tenth iteration waits for an upload"),
    "drift": Case("a summary takes longer with every iteration"),
    "debug_mode": Case("anomaly detection was left on"),
    "memory_growth": Case("rank 1 keeps a tensor from every iteration"),
    "memory_imbalance": Case("rank 1 holds a large table that its peer does not"),
    "allocator_retries": Case("ever larger tensors are made on a nearly full device", ranks=1, needs_accelerators=True),
    "stray_memory": Case("rank 1 puts a tensor on the device of rank 0", needs_accelerators=True),
    "hang": Case("rank 1 stops in the middle of training, until its peer times out", fails=True),
    "crash": Case("rank 1 raises an error", fails=True),
    "out_of_memory": Case("rank 1 asks for more memory than there is", fails=True),
    "collective_mismatch": Case("rank 1 calls broadcast where its peers call all_reduce", ranks=3, fails=True),
}
