"""Sizes of tensors and matrix products, from the shapes and types that profilers record."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Any

from rankprof.analysis.traces.model import Product, Shape, whole_number

# With the place of the first of the two operands among the inputs.
MATRIX_OPERATORS = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm"), 0),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_", "aten::_addmm_activation"), 1),
}
_ITEM_BYTES = {
    1: r"bool|byte|(un)?(signed )?char|u?int8(_t)?|(float|fp)8\w*",
    2: r"half|short( int)?|(b?float|b?fp|bf|u?int)16(_t)?",
    4: r"float|int|(float|fp|u?int)32(_t)?",
    8: r"double|long( int| long)?|(float|fp|u?int)64(_t)?",
}


def size_bytes(elements: object, dtype: object) -> int | None:
    name, count = str(dtype).lower().removeprefix("c10::"), whole_number(elements)
    sizes = (size for size, pattern in _ITEM_BYTES.items() if re.fullmatch(pattern, name))
    return None if count is None else next((count * size for size in sizes), None)


def shape_of(value: Any) -> Shape | None:
    is_shape = isinstance(value, list) and all(type(each) is int and 0 <= each < 2**40 for each in value)
    return tuple(value) if is_shape else None


def first_input_bytes(dims: Any, types: Any) -> int | None:
    if isinstance(dims, list) and isinstance(types, list) and dims and types and (shape := shape_of(dims[0])):
        return size_bytes(math.prod(shape), types[0])
    return None


def ascend_inputs(dims: str, types: object) -> tuple[list[list[int]], list[str]]:
    """Ascend's profiler writes an operator's inputs as `32,64;64,16` and `float;float`, and Kineto as lists."""
    shapes = [[int(each) for each in re.findall(r"-?\d{1,18}", part)] for part in dims.split(";")]
    return shapes, [each.strip() for each in types.split(";")] if isinstance(types, str) else []


def operator_product(name: str, dims: Any, types: Any) -> Product | None:
    """From the inputs of one of the `MATRIX_OPERATORS`, whose operands are never given transposed."""
    first = MATRIX_OPERATORS[name]
    if not isinstance(dims, list) or len(dims) < first + 2:
        return None
    a, b = shape_of(dims[first]), shape_of(dims[first + 1])
    if not a or not b or len(a) != len(b) or len(a) not in (2, 3) or a[-1] != b[-2]:
        return None
    dtype = str(types[first]).removeprefix("c10::") if isinstance(types, list) and len(types) > first else None
    return Product(a, b, (*a[:-1], b[-1]), dtype, (math.prod(a[:-2]), a[-2], b[-1], a[-1]))


def kernel_product(inputs: str, outputs: str, dtypes: str) -> Product | None:
    """From Ascend's `32,64;16,64`. It gives operands as they are stored, so the result tells which are transposed."""
    with contextlib.suppress(ValueError):
        (a, b, *_), (c, *_) = _shapes(inputs), _shapes(outputs)
        return Product(a, b, c, dtypes.split(";")[0] or None, _dims(a, b, c))
    return None


def _shapes(text: str) -> list[Shape]:
    return [tuple(map(int, part.split(","))) for part in text.strip("\"' ").split(";") if part.strip()]


def _dims(a: Shape, b: Shape, c: Shape) -> tuple[int, int, int, int] | None:
    if not (len(a) == len(b) == len(c) in (2, 3) and a[:-2] == b[:-2] == c[:-2]):
        return None
    batch, (m, n) = math.prod(c[:-2]), c[-2:]
    if a[-2] == m and b[-2:] in ((n, a[-1]), (a[-1], n)):
        return batch, m, n, a[-1]
    if a[-1] == m and b[-2:] == (a[-2], n):  # a weight's gradient, whose summed axis LM-SimBench calls m
        return batch, a[-2], m, n
    return (batch, m, n, a[-2]) if a[-1] == m and b[-2:] == (n, a[-2]) else None
