"""Times `rankprof report` on made-up kernel traces, beside HolisticTraceAnalysis, and checks the targets.

    python scripts/bench_traces.py --hta PYTHON

PYTHON is the interpreter of an environment with HolisticTraceAnalysis. Memory is the largest sum of the resident sizes
of a command's processes, sampled every 20 ms. The targets are judged by wall time, so run this on a quiet machine; CPU
time, summed over processes, is printed beside it. Every run counts: nothing is repeated or discarded.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

RANKS, RANK_MB, LARGE_MB = 8, 100, (500, 2000)
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
breakdown = analysis.get_temporal_breakdown(visualize=False)
print((breakdown.sort_values("rank")["compute_time(us)"] / 1000).tolist())
"""
_OPERATORS = {
    "aten::mm": "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_kernel__5x_cublas",
    "aten::add": "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<c10::BFloat16>>(int)",
    "aten::native_layer_norm": "void at::native::vectorized_layer_norm_kernel<float, float>(int)",
    "aten::gelu": "void at::native::vectorized_elementwise_kernel<4, at::native::GeluCUDAKernelImpl>(int)",
    "record_param_comms": "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)",
}
_CALLS_IN_STEP = 2000
_TICKS_BETWEEN_SEARCHES = 10  # for a command's processes: searching at every tick would take much of a core


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str


def _step(number: int, chance: random.Random) -> Iterator[dict[str, Any]]:
    """Each call has two operators, a launch, a kernel and the arrow between those."""
    host, start_us = {"ph": "X", "pid": 4037, "tid": 4037}, 1_700_000_000_000_000 + number * _CALLS_IN_STEP * 100
    marker = {"cat": "user_annotation", "name": f"ProfilerStep#{number}", "args": {}}
    yield {**host, **marker, "ts": start_us, "dur": _CALLS_IN_STEP * 100}
    for call in range(_CALLS_IN_STEP):
        (operator,), at_us = chance.choices(list(_OPERATORS), [8, 20, 4, 4, 1]), start_us + call * 100 + 1
        key, stream = number * _CALLS_IN_STEP + call + 1, 20 if operator == "record_param_comms" else 7
        size = 1024 * chance.randint(1, 4)
        inputs = {"External id": key, "Input Dims": [[4096, size], [size, 1024]], "Input type": ["c10::BFloat16"] * 2}
        yield {**host, "cat": "cpu_op", "name": operator, "ts": at_us, "dur": 40, "args": inputs}
        yield {**host, "cat": "cpu_op", "name": "aten::empty", "ts": at_us + 2, "dur": 3, "args": {"External id": key}}
        ids = {"External id": key, "correlation": key}
        yield {**host, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": at_us + 10, "dur": 9, "args": ids}
        launch = {"device": 0, "stream": stream, "registers per thread": 96, "grid": [16, 1, 1], "block": [640, 1, 1]}
        device, length_us = {"pid": 0, "tid": stream, "ts": at_us + 25}, chance.randint(5, 95 if stream == 7 else 400)
        yield {
            "ph": "X",
            "cat": "kernel",
            "name": _OPERATORS[operator],
            **device,
            "dur": length_us,
            "args": {**ids, **launch},
        }
        yield {**host, "ph": "s", "id": key, "ts": at_us + 10, "cat": "ac2g", "name": "ac2g"}
        yield {"ph": "f", "id": key, **device, "cat": "ac2g", "name": "ac2g", "bp": "e"}


def write_trace(path: Path, rank: int, megabytes: int) -> None:
    chance, number = random.Random(rank), 0
    with path.open("w") as file:
        file.write(
            f'{{"schemaVersion": 1,\n"distributedInfo": {{"rank": {rank}, "world_size": {RANKS}}},\n"traceEvents": [\n'
        )
        while file.tell() < megabytes * 1e6:
            file.write(",\n" * bool(number) + json.dumps(list(_step(number, chance)))[1:-1])
            number += 1
        file.write("\n]}\n")


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.NoSuchProcess:
        return 0


def measure(title: str, *command: object) -> Cost:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began_s, cpu_before_s, most_bytes = time.monotonic(), _children_cpu_s(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=errors)
        for tick in itertools.takewhile(lambda _: process.poll() is None, itertools.count()):
            if tick % _TICKS_BETWEEN_SEARCHES == 0:
                family = process, *process.children(recursive=True)
            most_bytes = max(most_bytes, sum(map(_resident_bytes, family)))
            time.sleep(0.02)
        seconds, cpu_seconds = time.monotonic() - began_s, _children_cpu_s() - cpu_before_s
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{title} failed:\n{errors.read()}")
        print(f"{title:40} {seconds:7.1f} s {cpu_seconds:7.1f} s of CPU {most_bytes / 1e6:8.0f} MB", flush=True)
        return Cost(seconds, cpu_seconds, most_bytes / 1e6, output.read())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hta", metavar="PYTHON", help="without it, only the single large traces are read")
    options, report, met = parser.parse_args(), (sys.executable, "-m", "rankprof", "report", "--json"), {}
    if options.hta:
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(RANKS):
                write_trace(Path(folder, f"rank-{rank}.json"), rank, RANK_MB)
            ours = measure(f"rankprof, {RANKS} x {RANK_MB} MB", *report, folder)
            theirs = measure(f"HolisticTraceAnalysis, {RANKS} x {RANK_MB} MB", options.hta, "-c", HTA, folder)
        times, share = theirs.seconds / ours.seconds, ours.megabytes / theirs.megabytes
        by_cpu = theirs.cpu_seconds / ours.cpu_seconds
        met[f"{times:.1f} times as fast ({by_cpu:.1f} by CPU time), for a target of 5"] = times >= 5
        met[f"{share:.0%} of its memory, for a target of a third"] = share <= 1 / 3
        own_ms = [each["computing_ms"] for each in json.loads(ours.output)["kernels"]]
        their_ms = json.loads(theirs.output.splitlines()[-1])
        agree = len(own_ms) == len(their_ms) and all(
            math.isclose(*pair, rel_tol=1e-3) for pair in zip(own_ms, their_ms)
        )
        met[f"rank 0 computes for {own_ms[0]} ms, and for {their_ms[0]} ms by HTA; each rank is to be within 0.1%"] = (
            agree
        )
    costs = []
    for megabytes in LARGE_MB:
        with tempfile.TemporaryDirectory() as folder:
            write_trace(Path(folder, "rank-0.json"), 0, megabytes)
            costs.append(measure(f"rankprof, 1 x {megabytes} MB", *report, folder))
    growth = costs[1].seconds / costs[0].seconds / (LARGE_MB[1] / LARGE_MB[0])
    cpu_growth = costs[1].cpu_seconds / costs[0].cpu_seconds / (LARGE_MB[1] / LARGE_MB[0])
    met[f"{costs[1].megabytes:.0f} MB for the largest, for a target of 4000"] = costs[1].megabytes < 4000
    per_byte = f"{growth:.2f} times the smaller one's ({cpu_growth:.2f} by CPU time)"
    met[f"its time for each byte is {per_byte}, for a target of 1.3"] = growth <= 1.3
    for target, is_met in met.items():
        print("met:   " if is_met else "missed:", target)
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
