"""Trains with MindSpeed's causal ring attention, from the checkouts at MINDSPEED_DIR and MEGATRON_LM_DIR."""

import importlib
import os
import sys
from functools import partial

import kernels
import torch
import torch.distributed as dist
from attention_training import HEADS, device, main, train

sys.path += [os.environ["MINDSPEED_DIR"], os.environ["MEGATRON_LM_DIR"]]
kernels.install_npu_fusion_attention()
library = importlib.import_module("mindspeed.core.context_parallel.ring_context_parallel.ring_context_parallel")


def two_windows():
    """The rings of four ranks in windows of two."""
    rank = dist.get_rank()
    windows = [[0, 1], [2, 3]]
    groups = [dist.new_group(ranks) for ranks in windows]
    return {
        "cp_inner_ranks": windows[rank // 2],
        "cp_group_for_intra_window": groups[rank // 2],
        "cp_outer_ranks": [rank % 2, rank % 2 + 2],
        # A gradient has moved one place inside its window by the time it leaves, so it crosses diagonally.
        "cp_dkv_outer_ranks": [0, 3] if rank in (0, 3) else [1, 2],
    }


def ring(double=False, overlap=False):
    size = dist.get_world_size()
    options = {
        "causal": True,
        "cp_group": dist.group.WORLD,
        "cp_size": size,
        "rank": dist.get_rank(),
        "cp_global_ranks": list(range(size)),
        "cp_group_for_send_recv_overlap": dist.new_group() if overlap else None,
        **(two_windows() if double else {}),
    }
    # Without a mask, the library builds one of 2048 x 2048 in every call.
    mask = torch.ones(8, 8, dtype=torch.bool).triu(1).to(device())

    def attention(q, k, v):
        tensors = (each.flatten(2).transpose(0, 1).contiguous() for each in (q, k, v))
        out = library.ringattn_context_parallel(*tensors, HEADS, options, attn_mask=mask)
        return out.transpose(0, 1).unflatten(2, (HEADS, -1))

    return train(attention)


CASES = {"single": ring, "double": partial(ring, double=True), "single_overlap": partial(ring, overlap=True)}

if __name__ == "__main__":
    main(CASES)
