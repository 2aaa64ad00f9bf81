"""One process and one loop, with a span and a watched model.

python examples/plain_loop.py
"""

import devices
import torch
from torch import nn

import rankprof

device = devices.start()
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = [torch.randn(128, 256) for _ in range(20)]

with rankprof.profile(module_depth=1):
    rankprof.watch(model, "mlp")
    for batch in rankprof.iterate(loader):
        loss = model(batch.to(device)).square().mean()
        loss.backward()
        with rankprof.span("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
print(f"loss {loss.item()!r}")
