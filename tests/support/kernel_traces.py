"""Writes small files in the formats of the vendors' profilers and of Flight Recorder."""

import json
import pickle
from pathlib import Path

from json_schemas import parsed

from rankprof.cli import main

NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def event(category, name, start_us, length_us, thread=1, **args):
    pid = 0 if thread >= 7 else 99
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": thread,
        "ts": start_us,
        "dur": length_us,
        "args": args,
    }


def launched(name, launch_us, start_us, length_us, stream=7, category="kernel", **args):
    correlation = round(launch_us * 10)
    return [
        event("cuda_runtime", "cudaLaunchKernel", launch_us, 1, correlation=correlation),
        event(category, name, start_us, length_us, stream, correlation=correlation, **args),
    ]


def step(number, gemm_us=100, extra=None):
    """It takes 1000 µs: a product, then an all-reduce that ends at 900 and overlaps an addition by 50."""
    at = number * 1000
    operands = {"Input Dims": [[200, 500], [500, 1000]], "Input type": ["c10::BFloat16"] * 2}
    message = {"Collective name": "allreduce", "In msg nelems": 10**6, "dtype": "Float", "Group size": 4}
    return [
        event("user_annotation", f"ProfilerStep#{number}", at, 1000),
        event("user_annotation", "encoder", at + 5, 30),
        event("python_function", "nn.Module: Linear_0", at + 8, 20),
        event("cpu_op", "aten::linear", at + 9, 15),
        event("cpu_op", "aten::mm", at + 10, 10, **operands),
        *launched("ampere_bf16_gemm_128x64", at + 12, at + 100, gemm_us),
        *launched(NCCL, at + 40, at + 100 + gemm_us, 800 - gemm_us, 20, **message),
        event("cpu_op", "aten::add_", at + 50, 10),
        *launched(extra or "void at::native::vectorized_elementwise_kernel<4>(int)", at + 52, at + 700, 50),
    ]


def write_trace(path, events, rank=0, world_size=2, indent=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content = {"schemaVersion": 1, "distributedInfo": {"rank": rank, "world_size": world_size}, "traceEvents": events}
    Path(path).write_text(json.dumps(content, indent=indent))
    return Path(path)


def entry(group, sequence, name="all_reduce", state="scheduled"):
    numbers = {"collective_seq_id": sequence, "is_p2p": name.startswith(("send", "recv"))}
    return {"process_group": (group, ""), "profiling_name": f"nccl:{name}", "state": state, **numbers}


def write_dumps(folder, entries, groups, as_json=False):
    """`entries` has a list for each rank, or None for one that left no dump."""
    Path(folder).mkdir()
    for rank, own in enumerate(entries):
        config = {name: {"desc": "", "ranks": str(ranks)} for name, ranks in groups.items() if rank in ranks}
        content = {"version": "2.4", "pg_config": config, "entries": own}
        if own is not None:
            raw = json.dumps(content).encode() if as_json else pickle.dumps(content, 2)
            Path(folder, f"nccl_trace_rank_{rank}").write_bytes(raw)
    return folder


def reported(capsys, *paths):
    assert main(["report", *map(str, paths), "--json"]) == 0
    return parsed("report", capsys.readouterr().out)


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line
