"""Names kernels, and sorts them into LM-SimBench's categories."""

from __future__ import annotations

import functools
import re

MATMUL, CONVOLUTION, COMMUNICATING, MOVEMENT, OTHER = (
    "matmul",
    "convolution",
    "communication",
    "memory_movement",
    "other",
)

_ARITHMETIC = (
    "add|sub|muls?|(real)?div|pows?|greater|less|(not)?equal|cos|sin|exp|log|sqrt|neg|m(ax|in)imum|abs|reciprocal"
)
_RESHAPING = "slice|concat|cast|reshape|transpose|permute|nonzero|broadcast|^(view|range|sort|(un)?squeeze|expand)$"
# For an operator's type in lower case, with no underscores. The first match wins, in the order of that dataset.
_BY_TYPE = {
    MATMUL: "matmul|gemm",
    "attention": "attention",
    "normalization": "(rms|layer|lp)norm|norm$|normalization",
    "activation": "swiglu|gelu|relu|silu|sigmoid|tanh",
    "positional_encoding": "rotarypositionembedding|rope",
    "embedding": "embeddingdensegrad|embedding$",
    "indexing_or_embedding": "gather",
    "elementwise": f"^({_ARITHMETIC})$",
    "shape_transform": _RESHAPING,
    MOVEMENT: "tensormove|memco?py",
    "memory_init": "memset|(zeros|ones)like",
    "optimizer": "adam|optimizer",
    COMMUNICATING: "^hcom|allreduce|reducescatter|send|receive|recv",
    CONVOLUTION: "^(depthwise)?conv[123]d",
}
# For the names of PyTorch's operators and of GPU kernels, which come before those.
_BY_NAME = {
    CONVOLUTION: "convolution|conv[123]d|convolve|fprop|[dw]grad|winograd|implicit_gemm",
    "attention": "attention|fmha|flash_(fwd|bwd|attn)|sdpa",
    MATMUL: r"^(add|b|baddb|_scaled_|_int_|_grouped_)?mm_?$|gem[mv]|nvjet|^cijk_|splitkreduce",
    "normalization": "(batch|layer|group|rms)_?norm",
    "activation": "^threshold",
    "embedding": "embedding",
    "indexing_or_embedding": "^index|^scatter",
    "shape_transform": "^cat$|catarray",
    MOVEMENT: "^copy_$",
    "memory_init": "^(fill|zero)_$",
}
_OPERATIONS = {
    "reducescatter": "reduceScatter",
    "allreduce": "allReduce",
    "allgather": "allGather",
    "alltoallv": "alltoallv",
    "alltoall": "alltoall",
    "broadcast": "broadcast",
    "sendrecv": "batchSendRecv",
    "send": "send",
    "recv": "receive",
    "receive": "receive",
    "barrier": "barrier",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}


def _first(rules: dict[str, str], text: str) -> str | None:
    return next((category for category, pattern in rules.items() if re.search(pattern, text)), None)


@functools.lru_cache(1 << 14)
def category_of_type(op_type: str) -> str:
    return _first(_BY_TYPE, op_type.strip().lower()) or OTHER


@functools.lru_cache(1 << 16)
def category_of(kernel: str, operator: str | None) -> str:
    """For a kernel whose vendor gives no type. The operator that launched it says more than its name."""
    for name in filter(None, (operator and operator.rpartition("::")[2].lower(), kernel.lower())):
        bare = short_name(name).rpartition("::")[2]
        # Libraries hide the algorithm's name among a kernel's template arguments.
        found = _first(_BY_NAME, name if bare.startswith("kernel") else bare) or _first(_BY_TYPE, bare.replace("_", ""))
        if found is not None and found != COMMUNICATING:
            return found
    return "elementwise" if "elementwise" in kernel or kernel.startswith("triton_poi") else OTHER


def short_name(kernel: str) -> str:
    """Without its return type, template arguments and parameters."""
    name = kernel.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"(?<=\w)[<(]", name, maxsplit=1)[0]


@functools.lru_cache(1 << 12)
def operation_of(name: str) -> str | None:
    """A collective's kind, spelt as in LM-SimBench, from the name of its kernel or of its call."""
    letters = short_name(name).lower().replace("_", "")
    return next((operation for word, operation in _OPERATIONS.items() if word in letters), None)
