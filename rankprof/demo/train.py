"""One rank of the demo. The sequence is split across the ranks, and each holds the whole model."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

import rankprof
from rankprof.demo.ring_attention import RingAttention
from rankprof.local_job import join

VOCABULARY, WIDTH, HEADS, LAYERS = 64, 64, 4, 2
BATCH, TOKENS_PER_RANK, ITERATIONS = 2, 256, 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(RingAttention.apply(query, key, value).transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


def batches(device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each sequence counts upwards from a random token. Yields this rank's share, and the tokens that follow."""
    first = dist.get_rank() * TOKENS_PER_RANK
    for _ in range(ITERATIONS):
        tokens = (torch.randint(VOCABULARY, (BATCH, 1)) + torch.arange(first, first + TOKENS_PER_RANK + 1)) % VOCABULARY
        yield tokens[:, :-1].to(device), tokens[:, 1:].to(device)


def main() -> None:
    device = join()
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), *(Block() for _ in range(LAYERS)), nn.Linear(WIDTH, VOCABULARY)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    size, losses = dist.get_world_size(), []
    meta = {"dtype": "fp32", "shape": [BATCH, size * TOKENS_PER_RANK, WIDTH]}
    with rankprof.profile(config=f"dp1-tp1-pp1-cp{size}-noRC", meta=meta):
        rankprof.watch(model, "transformer")
        for tokens, targets in rankprof.iterate(batches(device)):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
            loss.backward()
            with rankprof.span("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
        if dist.get_rank() == 0:
            print(
                f"Trained for {ITERATIONS} iterations: the loss went from {losses[0]:.4f} to {losses[-1]:.4f}.",
                flush=True,
            )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
