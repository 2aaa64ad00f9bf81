"""Trains with ring-flash-attn's causal variants."""

import importlib
from functools import partial

import kernels
import torch
import torch.distributed as dist
from attention_training import TOKENS, device, main, train

kernels.install_flash_attn()
library = importlib.import_module("ring_flash_attn")


def llama3():
    rank, size = dist.get_rank(), dist.get_world_size()
    boundaries = torch.tensor([0, TOKENS * size], dtype=torch.int32)
    of_q, of_k, *longest, keys = library.llama3_flash_attn_prepare_cu_seqlens(boundaries, True, rank, size)
    lengths = of_q.to(device()), of_k.to(device()), *longest

    def attention(q, k, v):
        # The loop is over groups of heads. Two groups keep its length apart from the number of ranks.
        return library.llama3_flash_attn_varlen_func(
            q[0], k[0], v[0], *lengths, heads_k_stride=2, local_k_slice=keys, causal=True
        ).unsqueeze(0)

    return train(attention)


CASES = {
    "ring": lambda: train(partial(library.ring_flash_attn_func, causal=True)),
    "zigzag": lambda: train(partial(library.zigzag_ring_flash_attn_func, causal=True)),
    "stripe": lambda: train(partial(library.stripe_flash_attn_func, causal=True)),
    "llama3": llama3,
}

if __name__ == "__main__":
    main(CASES)
