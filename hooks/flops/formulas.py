"""The FLOPs of each operator that multiplies matrices. A multiplication and an addition are two.

Attention counts its whole matrix of scores, whatever its mask, as `torch.utils.flop_counter` does.
"""

from __future__ import annotations

import math
from typing import Any, Callable, NamedTuple

MATRIX, ATTENTION, CONVOLUTION = "matrix", "attention", "convolution"


class Work(NamedTuple):
    kind: str
    dtype: Any
    flops: float  # NaN if they depend on values that only the device has
    recomputed_flops: float = 0  # besides those


Formula = Callable[[tuple[Any, ...], Any], Work]  # it is given the arguments and the result


def _product(first: int) -> Formula:
    """Also of batches, and of groups whose rows or columns lie in one matrix. Plain attention multiplies batches."""

    def work(args: tuple[Any, ...], result: Any) -> Work:
        left, right = args[first : first + 2]
        is_batched = left.dim() == right.dim() == 3
        flops = 2 * math.prod(left.shape[-3 if is_batched else -2 :]) * right.shape[-1]
        return Work(ATTENTION if is_batched else MATRIX, left.dtype, flops)

    return work


def _matmul(args: tuple[Any, ...], result: Any) -> Work:
    left, right = args[:2]
    return Work(ATTENTION if right.dim() > 2 else MATRIX, left.dtype, 2 * result.numel() * left.shape[-1])


def _matmul_backward(args: tuple[Any, ...], result: Any) -> Work:
    gradient, left, right, wanted = args[:4]
    work = _matmul((left, right), gradient)
    return work._replace(flops=work.flops * sum(wanted))


def _convolution(args: tuple[Any, ...], result: Any) -> Work:
    images, weight, is_transposed = args[0], args[1], args[6]
    return Work(
        CONVOLUTION, weight.dtype, 2 * (images if is_transposed else result).numel() * math.prod(weight.shape[1:])
    )


def _convolution_backward(args: tuple[Any, ...], result: Any) -> Work:
    work = _convolution(args[1:], args[0])
    return work._replace(flops=work.flops * sum(args[10][:2]))


def _attention(first: int, sequence_dim: Callable[[tuple[Any, ...]], int], is_backward: bool = False) -> Formula:
    """A fused backward has four products, and works out the scores again."""

    def work(args: tuple[Any, ...], result: Any) -> Work:
        query, key, value = args[first : first + 3]
        scores = 2 * query.numel() * key.shape[dim] if (dim := sequence_dim(args)) >= 0 else math.nan
        flops = scores * (1 + value.shape[-1] / max(key.shape[-1], 1))
        return Work(ATTENTION, query.dtype, *((2 * flops, scores) if is_backward else (flops,)))

    return work


def _by_layout(args: tuple[Any, ...]) -> int:
    """Ascend names the dimensions, as in `BNSD`. Packed sequences have no `S`."""
    return next(each for each in args if type(each) is str).upper().find("S")


def _packed_attention(args: tuple[Any, ...], result: Any) -> Work:
    return Work(ATTENTION, args[0].dtype, math.nan)


_FUSED = [
    f"aten::_scaled_dot_product_{kind}"
    for kind in (
        *("flash_attention", "efficient_attention", "cudnn_attention"),
        *("flash_attention_for_cpu", "fused_attention_overrideable"),
    )
]
_PRODUCTS = "mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm"
FORMULAS: dict[str, Formula] = {
    **{f"aten::{name}": _product(0) for name in _PRODUCTS},
    **{f"aten::{name}": _product(1) for name in ("addmm", "addmm_", "baddbmm", "baddbmm_", "_addmm_activation")},
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **{name: _attention(0, lambda args: 2) for name in _FUSED},
    **{f"{name}_backward": _attention(1, lambda args: 2, is_backward=True) for name in _FUSED},
    "aten::_flash_attention_forward": _packed_attention,
    "flash_attn::_flash_attn_forward": _attention(0, lambda args: 1),
    "flash_attn::_flash_attn_backward": _attention(1, lambda args: 1, is_backward=True),
    "flash_attn::_flash_attn_varlen_forward": _packed_attention,
}
# torch-npu has kernels of its own for operators that elsewhere come down to those above.
ASCEND_FORMULAS: dict[str, Formula] = {
    "aten::matmul": _matmul,
    "aten::matmul_backward": _matmul_backward,
    "npu::npu_fusion_attention": _attention(0, _by_layout),
    "npu::npu_fusion_attention_grad": _attention(0, _by_layout, is_backward=True),
}
