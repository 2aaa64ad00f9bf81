"""One model with and without activation recomputation, for one table of peak memory.

A process has one peak counter, so each config runs in a process of its own:

    python examples/recomputation.py
    python examples/recomputation.py --recompute
    rankprof export rankprof-runs/2* -o memory-table
"""

from __future__ import annotations

import argparse

import devices
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import rankprof


class Model(nn.Module):
    def __init__(self, recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16)) for _ in range(6)
        )

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.recompute else block(x))
        return x


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--recompute", action="store_true")
recompute = parser.parse_args().recompute

device = devices.start()
model = Model(recompute).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with rankprof.profile(config=f"dp1-tp1-pp1-cp1-{'RC' if recompute else 'noRC'}", warmup=1):
    rankprof.watch(model)
    for _ in range(3):
        with rankprof.iteration():
            model(torch.randn(8448, 16, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
devices.finish()
