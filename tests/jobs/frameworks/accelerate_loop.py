"""A hand-written Accelerate loop on two CPU ranks. It calls step() on every batch, and every second call updates."""

import planted
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS, BATCH, WIDTH, ACCUMULATION = 2, 2, 16, 2


def main():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    # With the wrong launcher flags, Accelerate carries on in a single process.
    assert accelerator.num_processes == RANKS, accelerator.state
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    features = torch.randn(8 * ACCUMULATION * RANKS * BATCH, WIDTH)
    loader = DataLoader(TensorDataset(features, features.mean(1, keepdim=True)), batch_size=BATCH)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    updates, losses = 0, []
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        updates += accelerator.sync_gradients
        losses.append(loss.item())
    planted.tell(updates=updates, losses=losses)
    accelerator.end_training()


if __name__ == "__main__":
    main()
