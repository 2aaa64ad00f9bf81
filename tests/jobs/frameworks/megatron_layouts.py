"""A Megatron-core GPT in any layout: megatron_layouts.py TP PP RECOMPUTE [MICRO_BATCH]. It trains until it is stopped.

`megatron_layouts.toml` sweeps it.
"""

import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

GLOBAL_BATCH, LENGTH, VOCABULARY = 16, 1024, 16384
tp, pp, recomputes, micro_batch = map(int, [*sys.argv[1:], 2][:4])

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
parallel_state.initialize_model_parallel(tensor_model_parallel_size=tp, pipeline_model_parallel_size=pp)
tensor_parallel.model_parallel_cuda_manual_seed(0)
recomputation = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
config = TransformerConfig(
    num_layers=4,
    hidden_size=1024,
    num_attention_heads=16,
    num_query_groups=4,
    tensor_model_parallel_size=tp,
    pipeline_model_parallel_size=pp,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
    finalize_model_grads_func=finalize_model_grads,
    **recomputation if recomputes else {},
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    vocab_size=VOCABULARY,
    max_sequence_length=LENGTH,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
)
reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
model = DistributedDataParallel(config, reduction, gpt.cuda().bfloat16())
optimizer = get_megatron_optimizer(
    OptimizerConfig(lr=1e-3, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True, clip_grad=0.0),
    [model],
)
tokens = torch.randint(VOCABULARY, (micro_batch, LENGTH)).cuda()
positions = torch.arange(LENGTH).repeat(micro_batch, 1).cuda()
future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()


def forward_step(_, model):
    return model(tokens, positions, future, labels=tokens), lambda losses: (losses.float().mean(), {})


while True:
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=[model],
        num_microbatches=GLOBAL_BATCH // micro_batch // parallel_state.get_data_parallel_world_size(),
        seq_length=LENGTH,
        micro_batch_size=micro_batch,
        forward_only=False,
    )
    optimizer.step()
    torch.cuda.synchronize()
