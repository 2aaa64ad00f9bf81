"""Lightning's Trainer with DDP on two CPU ranks: two epochs of four batches, each followed by validation."""

import lightning
import planted
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANKS, BATCH, WIDTH = 2, 2, 16


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        self.losses = []

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch):
        inputs, targets = batch
        loss = nn.functional.mse_loss(self(inputs), targets)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        inputs, targets = batch
        self.log("validation_loss", nn.functional.mse_loss(self(inputs), targets), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def loader(batches_per_rank):
    inputs = torch.randn(batches_per_rank * RANKS * BATCH, WIDTH)
    return DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size=BATCH)


def main():
    lightning.seed_everything(0)
    model = Regression()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=RANKS, strategy="ddp", max_epochs=2, enable_progress_bar=False
    )
    trainer.fit(model, loader(4), loader(3))
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    planted.tell(updates=trainer.global_step, losses=model.losses)
    planted.finish()


if __name__ == "__main__":
    main()
