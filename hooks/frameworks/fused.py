"""Which libraries communicate inside their kernels in this job. There, waiting for a peer looks like work."""

from __future__ import annotations

from rankprof.hooks.patches import loaded

_MEGATRON_FLAGS = {
    "use_ascend_mc2": "MindSpeed's MC2",
    "use_ascend_coc": "MindSpeed's CoC",
    "tp_comm_overlap": "TransformerEngine's userbuffers",
    "moe_enable_deepep": "DeepEP",
}


def fused_communication() -> list[str]:
    arguments = loaded("megatron.training.global_vars", "_GLOBAL_ARGS")
    found = [name for flag, name in _MEGATRON_FLAGS.items() if getattr(arguments, flag, False)]
    if loaded("transformer_engine.pytorch.module.base", "_ub_communicators"):
        found.append(_MEGATRON_FLAGS["tp_comm_overlap"])
    # Megatron imports it whenever it is installed.
    if arguments is None and loaded("deep_ep") is not None:
        found.append("DeepEP")
    return sorted(set(found))
