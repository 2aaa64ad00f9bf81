"""Trains with TransformerEngine's own `context_parallel.py`, in each of its modes. It needs CUDA.

The package's compiled parts are absent, so whatever that file imports is a stand-in, and so are its two kernels.
"""

import enum
import importlib
import importlib.util
import sys
import types
from functools import partial
from pathlib import Path
from unittest import mock

import kernels
import planted
import torch
import torch.distributed as dist
from attention_training import TOKENS, device, main, train

PACKAGE = "transformer_engine.pytorch"
ATTENTION = f"{PACKAGE}.attention.dot_product_attention"
STAND_INS = """
    transformer_engine_torch .utils .cpp_extensions .cpp_extensions.fused_attn .quantization .tensor
    .tensor.float8_tensor .tensor.storage .tensor.storage.float8_tensor_storage .quantized_tensor .jit .graph .constants
    .distributed .attention.dot_product_attention.utils
"""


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


def import_context_parallel():
    root = Path(importlib.util.find_spec("transformer_engine").origin).parent.parent
    for name in ("transformer_engine", PACKAGE, f"{PACKAGE}.attention", ATTENTION):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(root.joinpath(*name.split(".")))]
    for name in STAND_INS.split():
        sys.modules[PACKAGE * name.startswith(".") + name] = mock.MagicMock(__spec__=None)
    for name in [name for name in sys.modules if name.startswith("transformer_engine.")]:
        setattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], sys.modules[name])
    sys.modules[f"{PACKAGE}.jit"].jit_fuser = lambda function: function
    strategies = enum.Enum("CPLoadBalancingStrategy", "DUAL_CHUNK_SWAP NO_LOAD_BALANCE")
    sys.modules[f"{PACKAGE}.constants"].CPLoadBalancingStrategy = strategies
    module = importlib.import_module(f"{ATTENTION}.context_parallel")
    del sys.modules[f"{PACKAGE}.distributed"]
    absent = type("Absent", (), {})
    vars(module).update(
        fused_attn_fwd=_forward,
        fused_attn_bwd=_backward,
        Float8Tensor=absent,
        Float8TensorStorage=absent,
        QuantizedTensorStorage=absent,
        dist_group_type=dist.ProcessGroup,
        get_distributed_world_size=dist.get_world_size,
        get_distributed_rank=dist.get_rank,
        gather_along_first_dim=_gather,
        reduce_scatter_along_first_dim=_scatter,
        get_cudnn_version=lambda: (9, 18, 0),
        get_device_compute_capability=lambda: (9, 0),
        is_graph_capturing=lambda: False,
        nvtx_range_push=lambda name: None,
        nvtx_range_pop=lambda name: None,
        prepare_for_saving=lambda *tensors: (tensors, None),
        restore_from_func_ctx=lambda ctx: ctx.saved_tensors,
    )
    module.dpa_utils.get_attention_quantizers = lambda *_: (None,) * 6
    module.dpa_utils.get_qkv_format = lambda layout, *_: ("bshd",) * 3
    module.dpa_utils.get_full_cu_seqlens = lambda batch, tokens, where: torch.arange(batch + 1, device=where) * tokens
    return module


library = import_context_parallel()


def attention_with(mode, lead_ms=0):
    """With `lead_ms`, the device is that far behind the host as each pass begins, as it is in a real model."""
    group, ranks = dist.group.WORLD, list(range(dist.get_world_size()))
    if mode == "a2a+p2p":
        across = [ranks[0::2], ranks[1::2]]
        group = [dist.new_subgroups(2)[0], dist.new_subgroups_by_enumeration(across)[0]]
    stream, whole = torch.cuda.Stream(), TOKENS * dist.get_world_size()
    ends = torch.tensor([0, whole], dtype=torch.int32, device=device())

    def attention(q, k, v):
        planted.work(lead_ms)
        tensors = [each.contiguous() for each in (q, k, v)]
        lengths = ends, ends, whole, whole, None, None
        options = {"use_fused_attention": True, "window_size": (-1, 0)}
        return library.attn_forward_func_with_cp(True, *tensors, *lengths, 0.0, group, ranks, stream, mode, **options)

    return train(attention)


CASES = {
    f"te_{mode.replace('+', '_')}": partial(attention_with, mode, 100)
    for mode in ("p2p", "a2a+p2p", "a2a", "all_gather")
}

if __name__ == "__main__":
    main(CASES)
