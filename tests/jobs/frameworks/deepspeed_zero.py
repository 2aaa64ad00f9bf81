"""DeepSpeed's ZeRO stage 2 on CPU ranks. It calls step() on every batch, and every second call updates."""

import deepspeed
import planted
import torch
from torch import nn

BATCH, WIDTH, ACCUMULATION = 2, 16, 2
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    # The default buckets take gigabytes.
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
}


def main():
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    torch.manual_seed(1 + engine.global_rank)
    losses = []
    for _ in range(8 * ACCUMULATION):
        inputs = torch.randn(BATCH, WIDTH)
        loss = nn.functional.mse_loss(engine(inputs), inputs.mean(1, keepdim=True))
        losses.append(loss.item())
        engine.backward(loss)
        engine.step()
    planted.tell(updates=engine.global_steps, losses=losses)
    planted.finish()


if __name__ == "__main__":
    main()
