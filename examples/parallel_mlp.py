"""Data and tensor parallelism by hand. It trains for ever, as `sweep.toml` stops it.

rankprof sweep examples/sweep.toml
"""

from __future__ import annotations

import argparse

import devices
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.checkpoint import checkpoint

import rankprof

TOKENS, WIDTH, HIDDEN, BLOCKS = 8448, 16, 2048, 4

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--recompute", action="store_true")
options = parser.parse_args()

device = devices.start()
tp, dp = options.tp, dist.get_world_size() // options.tp
tensor_group, _ = dist.new_subgroups(tp)
data_group, _ = dist.new_subgroups_by_enumeration([list(range(first, tp * dp, tp)) for first in range(tp)])


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, HIDDEN // tp), nn.GELU(), nn.Linear(HIDDEN // tp, WIDTH, bias=False))
            for _ in range(BLOCKS)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            share = checkpoint(block, x, use_reentrant=False) if options.recompute else block(x)
            x = x + all_reduce(share, group=tensor_group)
        return x


torch.manual_seed(dist.get_rank(tensor_group))
model = nn.parallel.DistributedDataParallel(Model().to(device), process_group=data_group)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = torch.Generator().manual_seed(dist.get_rank(data_group))
while True:
    model(torch.randn(TOKENS // dp, WIDTH, generator=batches).to(device)).square().mean().backward()
    rankprof.count(tokens=TOKENS // dp)
    optimizer.step()
    optimizer.zero_grad()
