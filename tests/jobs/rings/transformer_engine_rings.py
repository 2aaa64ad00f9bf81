"""Trains with TransformerEngine's own `context_parallel.py`, in each of its modes. It needs simulated CUDA."""

from functools import partial

import kernels
import planted
import torch
import torch.distributed as dist
from attention_training import TOKENS, device, main, train
from transformer_engine_source import import_real


def _swap(tensor):
    return tensor.transpose(1, 2)


def _forward(training, most_q, most_kv, ends_q, ends_kv, q, k, v, *args, **options):
    _, lse = kernels.attend(_swap(q), _swap(k), _swap(v), options["attn_scale"], False)
    return torch.empty_like(q), [lse.unsqueeze(-1), q.new_empty(2, dtype=torch.int64)]


def _backward(most_q, most_kv, ends_q, ends_kv, q, k, v, out, dout, dtype, saved, *args, **options):
    gradients = kernels.attend_backward(*map(_swap, (dout, q, k, v, out)), saved[0], options["attn_scale"], False)
    return *(_swap(each).contiguous() for each in gradients), None, None


def _gather(tensor, group):
    whole = tensor.new_empty(group.size() * tensor.shape[0], *tensor.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, tensor.contiguous(), group)


def _scatter(tensor, group):
    share = tensor.new_empty(tensor.shape[0] // group.size(), *tensor.shape[1:])
    return share, dist.reduce_scatter_tensor(share, tensor.contiguous(), group=group)


library = import_real("transformer_engine.pytorch.attention.dot_product_attention.context_parallel")
vars(library).update(
    fused_attn_fwd=_forward,
    fused_attn_bwd=_backward,
    get_distributed_world_size=dist.get_world_size,
    get_distributed_rank=dist.get_rank,
    gather_along_first_dim=_gather,
    reduce_scatter_along_first_dim=_scatter,
    get_cudnn_version=lambda: (9, 18, 0),
    get_device_compute_capability=lambda: (9, 0),
    is_graph_capturing=lambda: False,
    prepare_for_saving=lambda *tensors: (tensors, None),
    restore_from_func_ctx=lambda ctx: ctx.saved_tensors,
)
library.dpa_utils.get_attention_quantizers = lambda *_: (None,) * 6
library.dpa_utils.get_qkv_format = lambda layout, *_: ("bshd",) * 3
library.dpa_utils.get_full_cu_seqlens = lambda batch, tokens, where: torch.arange(batch + 1, device=where) * tokens


def attention_with(mode):
    """The device is 100 ms behind the host as each pass begins, as it is in a real model."""
    group, ranks = dist.group.WORLD, list(range(dist.get_world_size()))
    if mode == "a2a+p2p":
        group = [dist.new_subgroups(2)[0], dist.new_subgroups_by_enumeration([ranks[0::2], ranks[1::2]])[0]]
    stream, whole = torch.cuda.Stream(), TOKENS * dist.get_world_size()
    ends = torch.tensor([0, whole], dtype=torch.int32, device=device())

    def attention(q, k, v):
        planted.work(100)
        tensors = [each.contiguous() for each in (q, k, v)]
        lengths = ends, ends, whole, whole, None, None
        options = {"use_fused_attention": True, "window_size": (-1, 0)}
        return library.attn_forward_func_with_cp(True, *tensors, *lengths, 0.0, group, ranks, stream, mode, **options)

    return train(attention)


CASES = {
    f"te_{mode.replace('+', '_')}": partial(attention_with, mode) for mode in ("p2p", "a2a+p2p", "a2a", "all_gather")
}

if __name__ == "__main__":
    main(CASES)
