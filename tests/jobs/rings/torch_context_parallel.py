"""Trains with torch's own context parallelism: causal, with its default load balancing."""

from functools import partial

import kernels
import planted
import torch
import torch.distributed as dist
from attention_training import TOKENS, device, main, train
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import set_rotate_method
from torch.nn.attention import SDPBackend, sdpa_kernel

kernels.install_aten_flash_attention()


def attention(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def rotating_by(method):
    set_rotate_method(method)
    mesh = DeviceMesh.from_group(dist.group.WORLD, planted.KIND)
    # Each rank draws its own tokens, but the context needs a buffer to learn the sequence's length from.
    positions = torch.arange(TOKENS * mesh.size(), device=device())
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), context_parallel(mesh, buffers=[positions], buffer_seq_dims=[0]):
        return train(attention)


CASES = {method: partial(rotating_by, method) for method in ("alltoall", "allgather")}

if __name__ == "__main__":
    main(CASES)
