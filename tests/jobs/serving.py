"""Inference with no markers, or training for its FLOPs. One rank's device may be slower for each token."""

import os
import sys

import planted
import torch
from tiny_gpt import Gpt

import rankprof

device, rank = planted.start(), int(os.getenv("RANK", "0"))
prompts = torch.ones(2, 8, dtype=torch.long, device=device)
for name in sys.argv[1:]:
    model = Gpt(prompt_ms=20, token_ms=15 if name == "slow" and rank == 1 else 10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rankprof.profile(name):
        for index in range(8):
            if name == "training":
                model(prompts).sum().backward()
                optimizer.step()
            else:
                model.generate(prompts, 5 + (4 * rank + index % 3) * (name == "longer"))
                planted.synchronize()
planted.finish()
