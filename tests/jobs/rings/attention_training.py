"""The model and the training loop that every library's job shares."""

import hashlib
import sys

import kernels
import planted
import torch
import torch.distributed as dist

TOKENS = 8  # on each rank
HEADS = 4
HEAD_WIDTH = 8
WIDTH = HEADS * HEAD_WIDTH
UPDATES = 5


class Model(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.linear = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.attention = attention

    def forward(self, x):
        return self.attention(*self.linear(x).unflatten(-1, (3, HEADS, HEAD_WIDTH)).unbind(2))


def device():
    if planted.accelerator is None:
        return torch.device("cpu")
    return torch.device(planted.KIND, planted.accelerator.current_device())


def train(attention):
    """Trains around `attention(q, k, v)`, each [batch, tokens, heads, width].

    Returns a digest of this rank's outputs and gradients, or None on a simulated device.
    """
    torch.manual_seed(0)
    # In float32, ring-flash-attn sends gradients from a buffer that the next kernel overwrites.
    model = Model(attention).to(device(), torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    generator = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randn(UPDATES, 1, TOKENS, WIDTH, generator=generator).to(device(), torch.bfloat16)
    results = []
    for batch in batches:
        optimizer.zero_grad()
        output = model(batch)
        output.float().square().mean().backward()
        optimizer.step()
        results += [output.detach(), *(parameter.grad for parameter in model.parameters())]
    if kernels.SIMULATED:
        return None
    values = torch.cat([each.flatten() for each in results]).cpu()
    assert values.isfinite().all()
    return hashlib.sha256(bytes(values.view(torch.uint8).tolist())).hexdigest()


def main(cases):
    planted.start()
    planted.tell(digests={name: cases[name]() for name in sys.argv[1:] or cases})
    planted.finish()
