"""What the manual's Python examples take for granted. Each example is run after this text."""

import torch
import torch.distributed as dist

import rankprof  # noqa: F401

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(8, 8), batch_size=2)
q = k = v = torch.ones(1, 2, 4, 8)
attend = torch.nn.functional.scaled_dot_product_attention


def decode():
    return model(torch.ones(1, 8))


def pass_on(*tensors):
    """A ring of one rank has nobody to send to."""
    return []
