"""The shape of a transformer and how it is trained, from a Megatron or Hugging Face config, for `rankprof predict`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from rankprof.hooks.core.models import parameters, submodules, unwrapped
from rankprof.hooks.core.upstream import loaded

_HALF = (torch.bfloat16, torch.float16)
_MOST_ENTRIES = 200
# A setting of Megatron's that changes memory or time in a way that is not modelled, and what to call it.
_UNCOVERED = {
    "virtual_pipeline_model_parallel_size": "an interleaved pipeline",
    "num_layers_in_first_pipeline_stage": "stages of unequal depth",
    "num_layers_in_last_pipeline_stage": "stages of unequal depth",
    "pipeline_model_parallel_layout": "stages of unequal depth",
    "account_for_embedding_in_pipeline_split": "stages of unequal depth",
    "account_for_loss_in_pipeline_split": "stages of unequal depth",
    "multi_latent_attention": "latent attention",
    "mtp_num_layers": "multi-token prediction",
    "cpu_offloading": "offloading",
    "fp8": "fp8",
}


def shape_of(model: nn.Module, computes_in: str | None) -> dict[str, Any] | None:
    """Its keys are those of a sweep file's `[model]`. A Hugging Face config is kept whole, for the reader."""
    inner = unwrapped(model)
    config = vars(inner).get("config")
    if isinstance(config, loaded("megatron.core.models.gpt.gpt_model", "TransformerConfig") or ()):
        shape = _of_megatron(model, inner, config) if hasattr(inner, "vocab_size") else {}
    elif isinstance(getattr(config, "model_type", None), str):
        shape = _of_hugging_face(model, config, computes_in)
    else:
        return None
    sizes = [(each.numel(), each.requires_grad) for each in parameters(inner)]
    if 2 * sum(size for size, is_trained in sizes if is_trained) < sum(size for size, _ in sizes):
        shape["uncovered"] = "frozen parameters"
    return {key: value for key, value in shape.items() if value is not None} or None


def _of_megatron(model: nn.Module, gpt: Any, config: Any) -> dict[str, Any]:
    arguments, reduction = loaded("megatron.training.global_vars", "_GLOBAL_ARGS"), _reduction_of(model, gpt)
    names = {type(each).__name__ for each in submodules(gpt)}
    has_experts, half = bool(config.num_moe_experts), config.params_dtype in _HALF
    says_flash = getattr(config, "use_flash_attn", False) or getattr(arguments, "use_flash_attn", False)
    shape = {
        "layers": config.num_layers,
        "hidden": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": config.num_query_groups,
        "head_size": config.kv_channels,
        "ffn": config.ffn_hidden_size,
        "gated_mlp": bool(config.gated_linear_unit),
        "vocabulary": gpt.vocab_size,
        "tied_embeddings": bool(gpt.share_embeddings_and_output_weights),
        "experts": config.num_moe_experts,
        "experts_per_token": config.moe_router_topk if has_experts else None,
        "expert_ffn": config.moe_ffn_hidden_size if has_experts else None,
        "shared_ffn": getattr(config, "moe_shared_expert_intermediate_size", None),
        "flash_attention": bool(says_flash) or "DotProductAttention" not in names,
        "dropout": config.attention_dropout > 0,
        "sequence_parallel": bool(config.sequence_parallel) if config.tensor_model_parallel_size > 1 else None,
        "precision": None if half else "fp32",
        "micro_batch": getattr(arguments, "micro_batch_size", None),
        "global_batch": getattr(arguments, "global_batch_size", None),
        "uncovered": _uncovered(config),
    }
    if reduction is not None:
        shape.update(sharding=_megatron_sharding(reduction), gradient_buffer=True)
        if half:
            shape["precision"] = "mixed" if reduction.grad_reduce_in_fp32 else "mixed_half_gradients"
    return shape


def _reduction_of(model: nn.Module, gpt: Any) -> Any:
    """The config of Megatron's DDP. If a job calls the model inside it, the model's config may still lead there."""
    owners = [*submodules(model), getattr(getattr(gpt.config, "no_sync_func", None), "__self__", None)]
    return next((found for each in owners if (found := getattr(each, "__dict__", {}).get("ddp_config"))), None)


def _megatron_sharding(reduction: Any) -> str:
    if getattr(reduction, "use_megatron_fsdp", False) or getattr(reduction, "use_custom_fsdp", False):
        stages = {"optim": "zero1", "optim_grads": "zero2", "optim_grads_params": "zero3"}
        return stages.get(reduction.data_parallel_sharding_strategy, "none")
    return "zero1" if reduction.use_distributed_optimizer else "none"


def _uncovered(config: Any) -> str | None:
    if config.recompute_granularity == "selective" or config.recompute_method == "block":
        return "recomputation of only a part of the model"
    if config.num_moe_experts and getattr(config, "moe_layer_freq", 1) != 1:
        return "a mix of dense layers and layers of experts"
    return next((what for name, what in _UNCOVERED.items() if getattr(config, name, None)), None)


def _of_hugging_face(model: nn.Module, config: Any, computes_in: str | None) -> dict[str, Any]:
    """Only numbers and switches are kept of the config, since its texts hold paths."""
    numbers = [(key, value) for key, value in vars(config).items() if type(value) in (int, float, bool)]
    entries = {**dict(numbers[:_MOST_ENTRIES]), "model_type": config.model_type[:100]}
    entries["architectures"] = [base.__name__ for base in type(unwrapped(model)).__mro__[:2]]
    weight = next((each for each in parameters(model) if each.is_floating_point()), None)
    precision = "half" if weight is not None and weight.dtype in _HALF else "fp32"
    if precision == "fp32" and computes_in in ("bf16", "fp16"):
        precision = "autocast"
    sharding, names = "none", {base.__name__ for each in submodules(model) for base in type(each).__mro__}
    if "DeepSpeedEngine" in names:
        stage = getattr(model, "zero_optimization_stage", None)
        sharding = "none" if stage is None or not stage() else f"zero{int(stage())}"
        precision = "mixed_half_gradients" if precision == "half" else precision
    elif names & {"FullyShardedDataParallel", "FSDPModule"}:
        sharding = "zero3"
    attention = getattr(config, "_attn_implementation", None)
    return {
        "hugging_face": entries,
        "precision": precision,
        "sharding": sharding,
        "flash_attention": None if attention is None else attention != "eager",
    }
