"""DDP training that goes on until the file `stop` exists. While `slow` does, rank 2 is slow in backward."""

import os

import planted
import torch
import torch.distributed as dist

device = planted.start()
block = planted.Block(20, 40).to(device)
model = torch.nn.parallel.DistributedDataParallel(block)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
losses, stop = [], torch.zeros(1)
while not stop and len(losses) < int(os.getenv("ITERATIONS", "2000")):
    block.times_ms = 20, 40 + 25 * (dist.get_rank() == 2 and os.path.exists("slow"))
    loss = model(torch.randn(4, 16, device=device) + dist.get_rank()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
    dist.all_reduce(stop.fill_(os.path.exists("stop")))
planted.tell(losses=losses)
planted.finish()
