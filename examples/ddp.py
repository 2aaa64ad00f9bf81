"""Data-parallel training with an evaluation phase. It has no `profile()`, so it records only when asked to.

RANKPROF=1 torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import devices
import torch
import torch.distributed as dist
from torch import nn

import rankprof

device = devices.start()
network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(256, 1))
model = rankprof.watch(nn.parallel.DistributedDataParallel(network.to(device)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(dist.get_rank())
training, validation = torch.randn(12, 32, 64, device=device), torch.randn(4, 32, 64, device=device)

for epoch in range(2):
    model.train()
    for batch in rankprof.iterate(training):
        loss = nn.functional.mse_loss(model(batch), batch[:, :1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        errors = [nn.functional.mse_loss(model(batch), batch[:, :1]) for batch in rankprof.iterate(validation, "eval")]
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: loss {loss.item()!r}, validation {torch.stack(errors).mean().item()!r}")
devices.finish()
