"""The shape of a model, from the entries of its Hugging Face `config.json`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from rankprof.analysis.predicting.job import is_valid

_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head", "num_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head_size": ("head_dim",),
    "ffn": ("intermediate_size", "n_inner", "ffn_dim"),
    "vocabulary": ("vocab_size",),
    "tied_embeddings": ("tie_word_embeddings",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "experts_per_token": ("num_experts_per_tok",),
    "expert_ffn": ("moe_intermediate_size",),
    "shared_ffn": ("shared_expert_intermediate_size",),
}
# A config does not say whether its MLP has a gate, nor that its layers are plain ones. Its family does.
_GATED = """llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text phi3 olmo olmo2 olmo3 olmoe
granite granitemoe stablelm smollm3 cohere internlm2 baichuan glm glm4 exaone4"""
_UNGATED = "gpt2 gpt_neox gptj opt phi starcoder2 nemotron"
_TIED_UNLESS_SAID = "gpt2 opt gemma gemma2 gemma3_text starcoder2 cohere smollm3"
_UNCOVERED = {
    "is_encoder_decoder": "an encoder and a decoder",
    "vision_config": "a vision tower",
    "kv_lora_rank": "latent attention",
    "quantization_config": "quantized weights",
    "first_k_dense_replace": "a mix of dense layers and layers of experts",
    "mlp_only_layers": "a mix of dense layers and layers of experts",
}


def shape_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """By the keys of `[model]`. It has the key `uncovered` if the model is of another kind."""
    shape: dict[str, Any] = {}
    for key, names in _NAMES.items():
        for name in names:
            if is_valid(key, value := _as_meant(config.get(name))):
                shape.setdefault(key, value)
            elif value not in (None, 0):  # such as a list with a size for each layer
                shape["uncovered"] = f"{name} = {config[name]!r:.40} in its config"
    family = str(config.get("model_type")).strip().lower()[:100]
    if uncovered := _uncovered(config, family):
        return {**shape, "uncovered": uncovered}
    shape["gated_mlp"] = family in _GATED.split()
    shape.setdefault("tied_embeddings", family in _TIED_UNLESS_SAID.split())
    if family in ("gpt2", "gptj") and "hidden" in shape:
        shape.setdefault("ffn", 4 * shape["hidden"])
    shape["dropout"] = any(config.get(name) for name in ("attention_dropout", "attn_pdrop"))
    return shape


def _as_meant(value: Any) -> Any:
    """A config that was edited may have 8.0 or "8" for 8."""
    found = re.fullmatch(r"\s*([0-9]{1,10})(\.0*)?\s*", str(value))
    return value if found is None else int(found[1])


def _uncovered(config: Mapping[str, Any], family: str) -> str | None:
    if found := next((what for name, what in _UNCOVERED.items() if config.get(name)), None):
        return found
    if config.get("decoder_sparse_step", 1) != 1:
        return _UNCOVERED["mlp_only_layers"]
    if family not in (*_GATED.split(), *_UNGATED.split()):
        return f"a model of the type {family}"
    classes = config.get("architectures")
    if classes and not any(word in str(classes) for word in ("CausalLM", "LMHead")):
        return "a model without a language-model head"
    return None
