"""Recomputes through TransformerEngine's own `checkpoint`, as Megatron does under FP8. Each kind gets a profile."""

import planted
import torch
from transformer_engine_source import import_real

import rankprof

library = import_real("transformer_engine.pytorch.distributed")
library.has_te_modules = lambda network: True
library.FP8GlobalStateManager.is_fp8_enabled = lambda: False


class Model(planted.Block):
    def forward(self, x, reentrant):
        return library.checkpoint(super().forward, x, use_reentrant=reentrant)


device = planted.start()
for reentrant in (True, False):
    model = Model(10, 20).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rankprof.profile(f"reentrant-{reentrant}"):
        for _ in range(8):
            model(torch.ones(4, 16, device=device, requires_grad=True), reentrant).sum().backward()
            optimizer.step()
