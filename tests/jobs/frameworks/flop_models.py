"""Trains real architectures on batches of varying size, and then counts the same batches with torch's own counter."""

import planted
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import rankprof

SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 200}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, **HEADS))


MODELS = {
    "gpt2": lambda: transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
    "llama": llama,
    "lora": lambda: get_peft_model(llama(), LoraConfig(target_modules="all-linear")),
    "experts": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, **HEADS)),
    "resnet": lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig(depths=[1, 1, 1, 1])),
}


def batch(name, size):
    if name == "resnet":
        return {
            "pixel_values": torch.randn(size % 3 + 2, 3, 64, 64),
            "labels": torch.zeros(size % 3 + 2, dtype=torch.long),
        }
    return dict.fromkeys(("input_ids", "labels"), torch.randint(200, (1, size)))


for name, make in MODELS.items():
    model, batches, counts = make().train(), [batch(name, size) for size in (40, 25, 64, 90, 33, 120, 71)], []
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0)
    with rankprof.profile(name):
        for each in batches:
            model(**each).loss.backward()
            optimizer.step()
    # On the CPU, torch's counter knows neither fused attention nor grouped products.
    if name != "resnet":
        model.set_attn_implementation("eager")
    if name == "experts":
        model.set_experts_implementation("eager")
    for each in batches:
        with FlopCounterMode(display=False) as counter:
            model(**each).loss.backward()
        counts.append(counter.get_total_flops())
    planted.tell(**{name: counts})
