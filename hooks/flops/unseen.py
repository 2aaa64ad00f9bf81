"""Says why a count would be too low. Some kernels multiply matrices without passing through PyTorch's dispatcher."""

from __future__ import annotations

import re
import sys

from torch import nn

from rankprof.hooks.core.models import children, is_frozen_script, submodules

_OWN_KERNELS = {
    "transformer_engine": "TransformerEngine",
    "apex.fused_dense": "Apex's fused layers",
    "deepspeed.ops": "DeepSpeed's fused layers",
    "bitsandbytes": "bitsandbytes",
    "mamba_ssm": "Mamba's scans",
    "fla.": "linear attention",
    "megablocks": "MegaBlocks",
    "torch.nn.modules.rnn": "recurrent layers",
    "torch.nn.parallel.data_parallel": "DataParallel's threads",
    "torch.ao": "quantised layers",
}
_QUERIES = re.compile(
    "^(wq|q_proj|query|to_q|c_attn)$|qkv|query_key_value"
)  # the usual names of attention's first layer
_GROUPED = "GroupedMLP", "GmmExperts"  # Megatron's and MindSpeed's


def unseen_kernels(models: list[nn.Module], saw_attention: bool) -> str | None:
    for module in (each for model in models for each in submodules(model)):
        kind = type(module)
        packages = [f"{base.__module__}." for base in kind.__mro__]
        for start, name in _OWN_KERNELS.items():
            if any(each.startswith(start) for each in packages) and "Cell" not in kind.__name__:
                return name
        if is_frozen_script(module):
            return "frozen TorchScript"
        if vars(module).get("gradient_accumulation_fusion") is True or kind.__name__.startswith(_GROUPED):
            return f"the fused products of {kind.__name__}"
        if not saw_attention and any(_QUERIES.search(name) for name, _ in children(module)):
            return f"the attention in {kind.__name__}"
    compiled = (
        module for name, module in list(sys.modules.items()) if name.startswith("torch._inductor.runtime.compile")
    )
    is_tuned = any(name.startswith("triton_tem_") for module in compiled for name in list(vars(module)))
    return "the compiler's own matrix or attention kernels" if is_tuned else None
