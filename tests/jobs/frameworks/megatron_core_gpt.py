"""A Megatron-core GPT on four ranks (tensor 2, pipeline 2), with Megatron's schedule, DDP and optimizer."""

import planted
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

MICROBATCHES, BATCH, LENGTH, VOCABULARY = 4, 2, 32, 128


def batches(device):
    # Every rank draws the same tokens, as they all hold parts of one replica.
    generator = torch.Generator().manual_seed(0)
    positions = torch.arange(LENGTH).repeat(BATCH, 1).to(device)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).to(device)
    while True:
        text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        yield text[:, :-1].contiguous().to(device), positions, future, text[:, 1:].contiguous().to(device)


def mean_loss(token_losses):
    loss = token_losses.float().mean()
    return loss, {"loss": loss.detach().clone()}  # the schedule scales the loss in place


def forward_step(data, model):
    tokens, positions, mask, labels = next(data)
    return model(tokens, positions, mask, labels=labels), mean_loss


def build(device):
    """Returns the model, and a function that makes one update."""
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=64,
        num_attention_heads=4,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    gpt = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=VOCABULARY,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt.to(device))
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [model])
    forward_backward = get_forward_backward_func()
    data = batches(device)

    def step():
        model.zero_grad_buffer()
        optimizer.zero_grad()
        results = forward_backward(
            forward_step_func=forward_step,
            data_iterator=data,
            model=[model],
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
            forward_only=False,
        )
        return optimizer.step()[0], results

    return model, step


def main():
    _, step = build(planted.start())
    updates, losses = 0, []
    for _ in range(8):
        updated, results = step()
        updates += updated
        if results:  # only the last stage has a loss
            losses.append(torch.stack([result["loss"] for result in results]).mean())
    planted.tell(updates=updates, losses=[loss.item() for loss in losses])
    planted.finish()


if __name__ == "__main__":
    main()
