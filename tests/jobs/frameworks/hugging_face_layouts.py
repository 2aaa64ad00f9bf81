"""A Hugging Face Llama on one device: hugging_face_layouts.py MICRO_BATCH RECOMPUTE."""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

GLOBAL_BATCH, LENGTH = 16, 512
micro_batch, recomputes = map(int, sys.argv[1:])
shape = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=6, vocab_size=8192, use_cache=False, **shape)).cuda().train()
if recomputes:
    model.gradient_checkpointing_enable()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(8192, (micro_batch, LENGTH)).cuda()
for _ in range(6):
    for _ in range(GLOBAL_BATCH // micro_batch):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
