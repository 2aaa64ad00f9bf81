"""100,000 small iterations of DDP, with a ring that has no markers. It knows nothing of rankprof."""

import time

import planted
import torch
import torch.distributed as dist


class RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        incoming, peer = torch.empty_like(x), 1 - dist.get_rank()
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, incoming, peer)]):
            work.wait()
        return x + incoming

    @staticmethod
    def backward(ctx, gradient):
        return gradient


device = planted.start()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0), torch.ones(2, device=device)
for _ in range(100_000):
    RingAttention.apply(model(batch)).sum().backward()
    optimizer.step()
planted.tell(ended_at=time.time())
planted.finish()
