"""Which libraries communicate inside their kernels in this job. There, waiting for a peer looks like work."""

from __future__ import annotations

from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.frameworks import megatron
from rankprof.hooks.frameworks.job import Job

_MEGATRON_FLAGS = {
    **dict.fromkeys(("use_ascend_mc2", "moe_alltoall_mc2", "moe_bmm_mc2"), "MindSpeed's MC2"),
    "use_ascend_coc": "MindSpeed's CoC",
    "tp_comm_overlap": "TransformerEngine's userbuffers",
    "moe_enable_deepep": "DeepEP",
}
_FLEX_BACKENDS = {"deepep": "DeepEP", "hybridep": "HybridEP"}


def fused_communication(job: Job) -> list[str]:
    """Megatron-LM has its flags in its arguments. Megatron-core alone has them in each module's config."""
    arguments = loaded("megatron.training.global_vars", "_GLOBAL_ARGS")
    found = []
    for config in filter(None, [arguments, *megatron.configs(job)]):
        found += [name for flag, name in _MEGATRON_FLAGS.items() if getattr(config, flag, False)]
        if getattr(config, "moe_token_dispatcher_type", None) == "flex":
            backend = getattr(config, "moe_flex_dispatcher_backend", "deepep")
            found.append(_FLEX_BACKENDS.get(backend, backend))
    if loaded("transformer_engine.pytorch.module.base", "_ub_communicators"):
        found.append(_MEGATRON_FLAGS["tp_comm_overlap"])
    # Megatron imports it whenever it is installed.
    if loaded("megatron.core") is None and loaded("deep_ep") is not None:
        found.append("DeepEP")
    return sorted(set(found))
