"""A Hugging Face Llama: hugging_face_layouts.py MICRO_BATCH RECOMPUTE [ddp|fsdp]. The last needs torchrun."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

GLOBAL_BATCH, LENGTH = 16, 512
micro_batch, recomputes, wrapper, replicas = int(sys.argv[1]), int(sys.argv[2]), "".join(sys.argv[3:]), 1
if wrapper:
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())
    replicas = dist.get_world_size()
shape = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=6, vocab_size=8192, use_cache=False, **shape)).cuda().train()
if recomputes:
    model.gradient_checkpointing_enable()
if wrapper == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif wrapper == "fsdp":
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(8192, (micro_batch, LENGTH)).cuda()
for _ in range(6):
    for _ in range(GLOBAL_BATCH // micro_batch // replicas):
        with torch.autocast("cuda", torch.bfloat16, enabled=wrapper != "fsdp"):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
