"""Inference with no markers, or training for its FLOPs. One rank's device may be slower for each token."""

import os
import sys

import planted
import torch
from tiny_gpt import Gpt

import rankprof


class RingAttention(torch.nn.Linear):
    def forward(self, x):
        block = link.new_block()
        for step in range(2):
            transfer = None if step else link.pass_on(block)
            planted.work(10)
            block = transfer and planted.receive(transfer)
        return super().forward(x)


device, rank = planted.start(), int(os.getenv("RANK", "0"))
link, attention = planted.Link(device, 20), RingAttention(16, 16).to(device)
prompts = torch.ones(2, 8, dtype=torch.long, device=device)
for name in sys.argv[1:]:
    model = Gpt(prompt_ms=40, token_ms=45 if name == "slow" and rank == 1 else 30).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rankprof.profile(name), torch.set_grad_enabled(name == "training"):
        for index in range(8):
            if name == "training":
                model(prompts).sum().backward()
                optimizer.step()
            elif name == "ring":
                attention(torch.ones(4, 16, device=device))
            else:
                model.generate(prompts, 5 + (4 * rank + index % 3) * (name == "longer"))
                planted.synchronize()
link.drain()
planted.finish()
