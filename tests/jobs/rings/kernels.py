"""Stand-ins for fused attention kernels, so that the libraries around them run unmodified.

Each forward call takes KERNEL_MS of planted time, and each backward call twice that, whatever the block's size.
Dropout, windows, biases and grouped heads are not modelled.
"""

import importlib.machinery
import os
import sys
import types
from unittest import mock

import planted
import torch

KERNEL_MS = float(os.getenv("KERNEL_MS", "0"))
# A simulated device does no arithmetic, and would only add the time of a dozen small kernels to the planted one.
SIMULATED = planted.accelerator is not None and planted.simulator is not None

_registrations = []  # torch undoes a registration when its Library is collected


def _spend(ms):
    if ms:
        planted.work(ms)


def _scores(q, k, scale, causal):
    scores = q.float() @ k.float().mT * scale
    if causal:
        # The mask meets the bottom right corner, so a query also sees keys from before its block.
        rows, columns = scores.shape[-2:]
        future = torch.ones(rows, columns, dtype=torch.bool, device=q.device).triu(columns - rows + 1)
        scores = scores.masked_fill(future, -torch.inf)
    return scores


def attend(q, k, v, scale, causal):
    """Takes [..., heads, tokens, width]. Returns the output and each row's log-sum-exp."""
    _spend(KERNEL_MS)
    if SIMULATED:
        return torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
    scores = _scores(q, k, scale, causal)
    return (scores.softmax(-1) @ v.float()).to(q.dtype), scores.logsumexp(-1)


def attend_backward(dout, q, k, v, out, lse, scale, causal):
    """This block's share of the gradients, given the `out` and `lse` of the whole sequence."""
    _spend(2 * KERNEL_MS)
    if SIMULATED:
        return [torch.empty_like(each) for each in (q, k, v)]
    dout = dout.float()
    weights = (_scores(q, k, scale, causal) - lse.unsqueeze(-1)).exp()
    dscores = weights * (dout @ v.float().mT - (dout * out.float()).sum(-1, keepdim=True)) * scale
    return [each.to(q.dtype) for each in (dscores @ k.float(), dscores.mT @ q.float(), weights.mT @ dout)]


def _add_module(name, **members):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)  # find_spec raises on a module without one
    vars(module).update(members)
    sys.modules[name] = module
    return module


def _swap(tensor):
    """flash-attn puts tokens before heads."""
    return tensor.transpose(-3, -2)


def _flash_forward(q, k, v, dropout_p, softmax_scale, causal, **_):
    out, lse = attend(_swap(q), _swap(k), _swap(v), softmax_scale, causal)
    return _swap(out).contiguous(), lse, None, None


def _flash_backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal, *_, **__):
    gradients = attend_backward(*map(_swap, (dout, q, k, v, out)), softmax_lse, softmax_scale, causal)
    for buffer, gradient in zip((dq, dk, dv), gradients):
        buffer.copy_(_swap(gradient))


def _one_sequence(kernel):
    def varlen(cu_seqlens_q, cu_seqlens_k, **arguments):
        # Reading the boundaries of several sequences would make the host wait for the device.
        assert len(cu_seqlens_q) == len(cu_seqlens_k) == 2, "the stand-in takes one sequence"
        return kernel(**arguments)

    return varlen


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, causal):
        out, lse, _, _ = _flash_forward(q, k, v, 0.0, scale, causal)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.options = scale, causal
        return out

    @staticmethod
    def backward(ctx, dout):
        gradients = [torch.empty_like(each) for each in ctx.saved_tensors[:3]]
        _flash_backward(dout, *ctx.saved_tensors, *gradients, 0.0, *ctx.options)
        return *gradients, None, None


def _flash_attention(q, k, v, softmax_scale, causal, **_):
    return _FlashAttention.apply(q, k, v, softmax_scale, causal)


def install_flash_attn():
    """Call before importing a library that imports flash_attn."""
    interface = _add_module(
        "flash_attn.flash_attn_interface",
        _flash_attn_forward=_flash_forward,
        _flash_attn_backward=_flash_backward,
        _flash_attn_varlen_forward=_one_sequence(_flash_forward),
        _flash_attn_varlen_backward=_one_sequence(_flash_backward),
    )
    _add_module("flash_attn", __version__="2.7.4", flash_attn_interface=interface, flash_attn_func=_flash_attention)


def _aten_forward(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    out, lse = attend(query, key, value, scale or query.shape[-1] ** -0.5, is_causal)
    seed, offset = (query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out, lse, None, None, query.shape[2], key.shape[2], seed, offset, query.new_empty(0)


def _aten_backward(dout, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout_p, is_causal, *_, scale=None):
    return tuple(attend_backward(dout, q, k, v, out, lse, scale or q.shape[-1] ** -0.5, is_causal))


def scaled_dot_product_attention(query, key, value, is_causal=False):
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, is_causal=is_causal)[0]


def install_aten_flash_attention():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", _aten_forward, planted.KIND.upper())
    library.impl("_scaled_dot_product_flash_attention_backward", _aten_backward, planted.KIND.upper())
    _registrations.append(library)
    if planted.accelerator is None:
        # On the CPU torch picks another operator, which context_parallel does not turn into a ring.
        torch.nn.functional.scaled_dot_product_attention = scaled_dot_product_attention


def _split_heads(tensor, heads):
    """From Ascend's SBH layout: [tokens, batch, heads * width]."""
    return tensor.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)


def _join_heads(tensor):
    return tensor.permute(2, 0, 1, 3).flatten(2).contiguous()


def _npu_forward(q, k, v, heads, layout, *, atten_mask, scale, **_):
    assert layout == "SBH"
    out, lse = attend(*(_split_heads(each, heads) for each in (q, k, v)), scale, atten_mask is not None)
    # The kernel gives each row's maximum and sum, eight times over. Any pair with the same log-sum-exp merges alike.
    maximum = lse.unsqueeze(-1).expand(*lse.shape, 8).contiguous()
    return _join_heads(out), maximum, torch.ones_like(maximum), None, 0, 0, 0


def _npu_backward(q, k, v, dout, heads, layout, *, softmax_max, softmax_sum, attention_in, **options):
    assert layout == "SBH"
    lse = (softmax_max + softmax_sum.log())[..., 0]
    tensors = (_split_heads(each, heads) for each in (dout, q, k, v, attention_in))
    gradients = attend_backward(*tensors, lse, options["scale_value"], options["atten_mask"] is not None)
    return [_join_heads(each) for each in gradients]


def install_npu_fusion_attention():
    """Call before importing MindSpeed. Off Ascend, these two kernels are all there is of torch_npu."""
    if planted.KIND != "npu":
        _add_module("torch_npu", __file__=__file__)
        # MindSpeed registers unrelated operators with Ascend's graph compiler as it is imported.
        for name in (
            "",
            ".ge",
            ".ge_concrete_graph",
            ".ge_concrete_graph.fx2ge_converter",
            ".ge_concrete_graph.ge_graph",
        ):
            sys.modules[f"torchair{name}"] = mock.MagicMock()
    module = sys.modules["torch_npu"]
    module.npu_fusion_attention = _npu_forward
    module.npu_fusion_attention_grad = _npu_backward
