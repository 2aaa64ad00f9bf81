"""An ordinary data-parallel training script. It never imports rankprof.

RANKPROF=1 torchrun --standalone --nproc-per-node 2 examples/train.py [--slow-disk-on RANK] [--iterations N]
"""

import argparse
import time

import devices
import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--iterations", type=int, default=40)
parser.add_argument("--slow-disk-on", type=int, metavar="RANK", help="this rank takes 2 ms to read each sample")
options = parser.parse_args()
BATCH = 64


class Samples(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return options.iterations * BATCH

    def __getitem__(self, index: int) -> torch.Tensor:
        if dist.get_rank() == options.slow_disk_on:
            time.sleep(0.002)
        return torch.full((96, 256), index % 7 / 7)


device = devices.start()
network = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
model = nn.parallel.DistributedDataParallel(network.to(device))
optimizer = torch.optim.AdamW(model.parameters())
for batch in torch.utils.data.DataLoader(Samples(), batch_size=BATCH):
    batch = batch.to(device)
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    optimizer.zero_grad()
devices.finish()
