"""Logs rankprof's figures to TensorBoard. W&B's and MLflow's calls take the same dict.

pip install tensorboard
python examples/tensorboard_metrics.py
tensorboard --logdir tensorboard-logs
"""

import devices
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import rankprof

device = devices.start()
model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = [torch.randn(128, 256) for _ in range(20)]

with SummaryWriter("tensorboard-logs") as writer, rankprof.profile():
    for batch in rankprof.iterate(loader):
        model(batch.to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        rankprof.count(tokens=len(batch))
        # These are the figures of the latest iteration that the device has finished, which they name.
        figures = rankprof.metrics()
        for name, value in figures.items():
            writer.add_scalar(f"rankprof/{name}", value, figures["iteration"])
