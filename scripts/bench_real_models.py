"""rankprof's figures and cost in short runs of ordinary models, on one CUDA device. It needs transformers.

    python scripts/bench_real_models.py [JOB...]

Blocks of iterations with rankprof and without take turns in one process, so a change in the host's speed falls on both
alike. Each profiled block is a new run, and so costs what a job's first iterations do. The figures are medians over the
blocks. The weights are random, and nothing is downloaded. The exit status is 1 if a figure is wrong.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import io
import itertools
import statistics
import sys
import tempfile
import time
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import rankprof
from rankprof.analysis.diagnosis import report_of
from rankprof.analysis.runs.folders import find_runs
from rankprof.doctor.kernel_trace import KernelTime, traced

Step = Callable[[], torch.Tensor]
WARMUP, TRACED = 2, 4  # iterations
MOST_TIME_ERROR, MOST_SHARE_ERROR = 0.05, 0.05


def language_model(model: Any, batch: int, length: int) -> Step:
    optimizer, ids = torch.optim.AdamW(model.parameters(), fused=True), torch.randint(30_000, (batch, length)).cuda()

    def step() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def gpt2() -> Any:
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))


def llama() -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 8, "num_attention_heads": 16}
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes)).bfloat16()


def gpt2_large_batch() -> Step:
    return language_model(gpt2(), 16, 1024)


def gpt2_small_batch() -> Step:
    return language_model(gpt2(), 1, 128)


def llama_recomputed() -> Step:
    (model := llama()).gradient_checkpointing_enable({"use_reentrant": False})
    return language_model(model, 4, 2048)


def llama_fsdp2() -> Step:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model = llama()
    for module in (*model.model.layers, model):
        fully_shard(module)
    return language_model(model, 4, 2048)


def resnet50() -> Step:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    model.to("cuda", memory_format=torch.channels_last)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9), torch.amp.GradScaler()
    images = torch.randn(128, 3, 224, 224, device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.zeros(128, dtype=torch.long, device="cuda")

    def step() -> torch.Tensor:
        with torch.autocast("cuda"):
            loss = model(images, labels=labels).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    return step


JOBS = {each.__name__: each for each in (gpt2_large_batch, gpt2_small_batch, llama_recomputed, resnet50, llama_fsdp2)}


class Profiled(NamedTuple):
    stopwatch_ms: float
    reported_ms: float
    computing_ms: float | None
    has_exact_peak: bool
    is_lower_bound: bool  # the report says so of `computing_ms`


def stopwatch_ms(step: Step, iterations: int) -> float:
    """The job keeps its losses, as many do."""
    torch.cuda.reset_peak_memory_stats()
    losses = [step().detach() for _ in range(WARMUP)]
    torch.cuda.synchronize()
    began = time.perf_counter()
    losses += (step().detach() for _ in range(iterations - WARMUP))
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / (iterations - WARMUP) * 1e3


def profiled(step: Step, iterations: int) -> Profiled:
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stderr(io.StringIO()), rankprof.profile(folder, warmup=WARMUP):
            ms = stopwatch_ms(step, iterations)
        (run,) = find_runs([folder]).runs
        phase, is_exact = report_of(run).main, run.records[0].peak_bytes == torch.cuda.max_memory_allocated()
    computing_ms = None if phase.breakdown is None else phase.breakdown.whole.computing_ns / 1e6
    return Profiled(
        ms, phase.step_ns / 1e6, computing_ms, is_exact, bool(phase.breakdown and phase.breakdown.idle_is_upper_bound)
    )


def kernels_ms(step: Step) -> float | None:
    """For how long kernels run in an iteration, by torch.profiler. A simulated device has no trace."""
    found: list[KernelTime] = []
    with traced("cuda", found):
        for _ in range(TRACED):
            step()
        torch.cuda.synchronize()
    return found[0].busy_ns / TRACED / 1e6 if found else None


def measure(name: str, blocks: int, iterations: int) -> bool:
    step = JOBS[name]()
    stopwatch_ms(step, 2 * WARMUP)
    bare, ours = [], list[Profiled]()
    for number, is_profiled in itertools.product(range(blocks), (False, True)):
        gc.collect()
        if is_profiled == bool(number % 2):
            ours.append(profiled(step, iterations))
        else:
            bare.append(stopwatch_ms(step, iterations))
    ratios = sorted(each.stopwatch_ms / ms for each, ms in zip(ours, bare))
    reported = statistics.median(each.reported_ms / each.stopwatch_ms for each in ours)
    print(f"{name}: {statistics.median(bare):.1f} ms bare")
    print(f"  profiled over bare: {statistics.median(ratios):.3f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")
    print(f"  the reported time over a stopwatch's: {reported:.3f}")
    print(f"  the peak is the allocator's in {sum(each.has_exact_peak for each in ours)} of {blocks} runs")
    is_right = abs(reported - 1) <= MOST_TIME_ERROR and all(each.has_exact_peak for each in ours)
    split = [each for each in ours if each.computing_ms is not None]
    if split and (traced_ms := kernels_ms(step)) is not None:
        error = statistics.median((each.computing_ms - traced_ms) / each.reported_ms for each in split)
        print(f"  kernels take {traced_ms:.1f} ms, and the computing share is off by {100 * error:+.1f} points")
        bounds = sum(each.is_lower_bound for each in split)
        print(f"  the report gives that share as a lower bound in {bounds} of {len(split)} runs")
        is_right &= (error if bounds == len(split) else abs(error)) <= MOST_SHARE_ERROR
    if dist.is_initialized():
        dist.destroy_process_group()
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--blocks", type=int, default=7, help="with rankprof, and as many without")
    parser.add_argument("--iterations", type=int, default=24, help="in a block")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    return int(False in [measure(name, options.blocks, options.iterations) for name in options.jobs or JOBS])


if __name__ == "__main__":
    sys.exit(main())
