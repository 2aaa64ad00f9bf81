"""Trains with yunchang's Ulysses attention, alone and around a causal ring."""

import importlib
from functools import partial

import kernels
import torch
import torch.distributed as dist
from attention_training import main, train

kernels.install_flash_attn()
library = importlib.import_module("yunchang")


class Causal(torch.nn.Module):
    """Unlike a partial, keeps the library's module in the model's tree."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, q, k, v):
        return self.inner(q, k, v, causal=True)


def hybrid(ulysses, ring):
    library.set_seq_parallel_pg(ulysses, ring, dist.get_rank(), dist.get_world_size())
    return train(Causal(library.LongContextAttention()))


def plain_torch_ring(q, k, v):
    """Its Function has names of its own for its arguments."""
    module = importlib.import_module("yunchang.ring.ring_pytorch_attn")
    swap = partial(torch.transpose, dim0=1, dim1=2)

    def forward(q, k, v, softmax_scale, causal):
        out, lse = kernels.attend(swap(q), swap(k), swap(v), softmax_scale, causal)
        return swap(out), lse

    module.pytorch_attn_forward = forward
    # It returns one gradient too few for its arguments, so only its forward can run.
    with torch.no_grad():
        out = module.ring_pytorch_attn_func(q, k.contiguous(), v.contiguous(), causal=True, group=dist.group.WORLD)
    return q + out


CASES = {
    "plain_torch": lambda: train(plain_torch_ring),
    "ulysses2_ring2": partial(hybrid, 2, 2),
    "ulysses1_ring4": partial(hybrid, 1, 4),
    "ulysses": lambda: train(Causal(library.UlyssesAttention(dist.group.WORLD))),
}

if __name__ == "__main__":
    main(CASES)
