"""Eight updates of a tiny Llama on two CPU ranks, split by DeepSpeed's AutoTP (`tp`) or by its Ulysses (`sp`)."""

import sys

import deepspeed
import planted
import torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from transformers import LlamaConfig, LlamaForCausalLM

TOKENS = 16  # on each rank

deepspeed.init_distributed("gloo")
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 64}
model = LlamaForCausalLM(LlamaConfig(**sizes, attn_implementation="sdpa", use_cache=False))
config, mpu = {"train_micro_batch_size_per_gpu": 1}, None
if sys.argv[1] == "tp":
    config["tensor_parallel"] = {"autotp_size": 2}
else:
    config["sequence_parallel_size"] = 2
    mpu = UlyssesSPAttentionHF.register_with_transformers(
        model, "sdpa", sequence_parallel_size=2, micro_batch_size=1, seq_length=2 * TOKENS
    )
engine, *_ = deepspeed.initialize(
    model=model, config={**config, "optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}, mpu=mpu
)
first, losses = 0 if mpu is None else TOKENS * engine.global_rank, []
for _ in range(8):
    positions = torch.arange(first, first + TOKENS)[None]
    loss = engine(input_ids=torch.randint(64, (1, TOKENS)), position_ids=positions).logits.square().mean()
    losses.append(loss.item())
    engine.backward(loss)
    engine.step()
planted.tell(updates=engine.global_steps, losses=losses)
planted.finish()
