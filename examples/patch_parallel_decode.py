"""Benchmarks a small video decoder whose frames are split across the ranks, a band of rows each.

    for ranks in 1 2 4; do
        torchrun --standalone --nproc-per-node $ranks examples/patch_parallel_decode.py --dtype bf16 fp32
    done
    rankprof export rankprof-runs/2* -o decode-timings

Each dtype gives a run with a `timings_pp<ranks>_world<ranks>_summary.txt`.
"""

from __future__ import annotations

import argparse

import devices
import torch
import torch.distributed as dist
from torch import Tensor, nn

import rankprof

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
FRAMES, ROWS, COLUMNS, SCALE = 3, 24, 32, 2
HALO = 2  # each of the two convolutions looks one row beyond its band


@torch.no_grad()
def decode(decoder: nn.Module, latent: Tensor) -> Tensor:
    rank, size = dist.get_rank(), dist.get_world_size()
    top, bottom = ROWS * rank // size, ROWS * (rank + 1) // size
    above = min(top, HALO)
    with rankprof.span("band"):
        band = decoder(latent[:, :, top - above : bottom + HALO])
        band = band[:, :, above * SCALE : (above + bottom - top) * SCALE].contiguous()
    with rankprof.span("gather"):
        bands = [torch.empty_like(band) for _ in range(size)]
        dist.all_gather([each.view(torch.uint8) for each in bands], band.view(torch.uint8))  # old gloo has no bf16
    return torch.cat(bands, dim=2)


def run(dtype: str, device: torch.device) -> None:
    layers = (
        nn.Conv2d(4, 32, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(32, 3 * SCALE**2, 3, padding=1),
        nn.PixelShuffle(SCALE),
    )
    decoder = nn.Sequential(*layers).to(device, DTYPES[dtype])
    latent = torch.randn(FRAMES, 4, ROWS, COLUMNS).to(device, DTYPES[dtype])
    meta = {
        "pp_size": dist.get_world_size(),
        "dtype": dtype,
        "shape": [1, 3, FRAMES, ROWS * SCALE, COLUMNS * SCALE],
        "compile": False,
        "channels_last": False,
    }
    with rankprof.profile(meta=meta):
        timings = rankprof.benchmark(lambda: decode(decoder, latent), phase="decode", warmup=10, repeat=3)
    error = (decode(decoder, latent) - decoder(latent)).abs().max().item()
    if dist.get_rank() == 0:
        print(f"{dtype}: slowest rank {timings.slowest_ms} ms; differs from a whole decode by {error:.4f}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16"])
dtypes = parser.parse_args().dtype
rank_device = devices.start()
if not dist.is_initialized() or ROWS % dist.get_world_size():
    parser.error(f"run it under torchrun, with a number of ranks that divides {ROWS}")
for name in dtypes:
    run(name, rank_device)
devices.finish()
