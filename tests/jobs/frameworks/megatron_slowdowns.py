"""A Megatron-core GPT on two ranks, with each of some planted slowdowns in turn: megatron_slowdowns.py FAULT...

`skewed_router` and `even_router` have a mixture of experts. A simulator does no arithmetic, so their routing is given,
and the sums that Megatron makes of it are repeated on the host.
"""

import contextlib
import gc
import sys
import time

import planted
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from megatron_core_gpt import BATCH, LENGTH, VOCABULARY, batches, mean_loss
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import rankprof

STEPS, EXPERTS, TOKENS = 20, 2, BATCH * LENGTH


def on_host(tensor):
    """A simulator copies only whole blocks rightly."""
    whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return whole.cpu().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class ExactCounts(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.overloadpacket.__name__ in ("sum", "clone") and not result.is_floating_point():
            result.copy_(operator(*tree_map_only(torch.Tensor, on_host, args), **kwargs or {}))
        return result


def route(layer, hot_share):
    """The second rank's expert gets that share of the tokens, and an expert's work goes with its tokens."""
    chosen = torch.nn.functional.one_hot((torch.arange(TOKENS) < hot_share * TOKENS).long(), EXPERTS).bool().to(device)
    layer.router.routing = lambda logits, **_: (logits.view(-1, EXPERTS).softmax(-1), chosen)
    preprocess = layer.token_dispatcher.preprocess

    def exact(*args):
        with ExactCounts():
            return preprocess(*args)

    def work(module, inputs, output):
        return planted._Work.apply(output[0], len(inputs[0]) / 2, len(inputs[0])), output[1]

    layer.token_dispatcher.preprocess = exact
    layer.experts.register_forward_hook(work)


def train(fault):
    has_experts, stages = fault.endswith("router"), 1 + fault.endswith("microbatches")
    parallel_state.initialize_model_parallel(
        pipeline_model_parallel_size=stages, expert_model_parallel_size=1 + has_experts
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    experts = {
        "num_moe_experts": EXPERTS,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
        "add_bias_linear": False,
    }
    experts.update(expert_model_parallel_size=2, moe_token_dispatcher_type="alltoall")
    config = TransformerConfig(
        num_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        pipeline_model_parallel_size=stages,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
        **experts if has_experts else {},
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=EXPERTS if has_experts else None),
        vocab_size=VOCABULARY,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    ).to(device)
    for number, layer in enumerate(gpt.decoder.layers):
        layer.register_forward_hook(lambda _, inputs, output: (planted._Work.apply(output[0], 20, 40), *output[1:]))
        if has_experts:
            route(layer.mlp, 7 / 8 if fault == "skewed_router" and number == 1 else 1 / 2)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    optimizer, data, ends = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [model]), batches(device), []
    microbatches = 16 if fault == "many_microbatches" else 1

    def read_shard():
        time.sleep(0.06 * (fault == "slow_data"))
        return next(data)

    def forward_step(_, model):
        tokens, positions, mask, labels = read_shard()
        return model(tokens, positions, mask, labels=labels), mean_loss

    def log_metrics():
        time.sleep(0.06 * (fault == "slow_logging"))

    with contextlib.nullcontext() if fault == "many_microbatches" else rankprof.profile(fault):
        for _ in range(5 if microbatches > 1 else STEPS):
            model.zero_grad_buffer()
            optimizer.zero_grad()
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=None,
                model=[model],
                num_microbatches=microbatches,
                seq_length=LENGTH,
                micro_batch_size=BATCH,
                forward_only=False,
            )
            optimizer.step()
            planted.synchronize()
            log_metrics()
            if fault == "collects":
                gc.collect()
            ends.append(time.perf_counter() / microbatches)
    planted.tell(**{fault: (ends[-1] - ends[1]) / (len(ends) - 2) * 1e3})
    parallel_state.destroy_model_parallel()


moe_utils.te_general_gemm = None  # without TransformerEngine, this version leaves the name undefined
# Megatron sorts tokens by a mask on the device, which a simulator cannot. Their order does not matter here.
token_dispatcher.permute = lambda tokens, _, probs, **__: (tokens * 1, probs[:, 0] * 1, torch.arange(TOKENS).to(device))
device = planted.start()
for each in sys.argv[1:]:
    train(each)
planted.finish()
