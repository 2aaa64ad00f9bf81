"""A language model in the style of nanoGPT: it is called as `model(idx, targets)`, and has its own `generate`."""

import planted
import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 50


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.c_attn, self.mlp = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        query, key, value = (each.unflatten(2, (2, -1)).transpose(1, 2) for each in self.c_attn(x).chunk(3, 2))
        scores = (query @ key.transpose(2, 3)).softmax(-1)
        return x + self.mlp((scores @ value).transpose(1, 2).flatten(2))


class Gpt(nn.Module):
    """It takes a planted time for a whole prompt, and another for one more token."""

    def __init__(self, prompt_ms=0, token_ms=0, width=16):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, width), nn.Embedding(128, width)
        self.layers, self.head = nn.Sequential(Layer(width), Layer(width)), nn.Linear(width, VOCABULARY)
        self.times_ms = prompt_ms, token_ms

    def forward(self, idx, targets=None):
        planted.work(self.times_ms[idx.shape[1] == 1])
        positions = torch.arange(idx.shape[1], device=idx.device).expand_as(idx)
        logits = self.head(self.layers(self.wte(idx) + self.wpe(positions)))
        return logits if targets is None else functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    @torch.no_grad()
    def generate(self, idx, count):
        for _ in range(count):
            idx = self(idx)[:, -1:].argmax(-1)
        return idx


def flops_in_training(rows, length, width=16):
    layer = 2 * rows * length * 4 * width**2 + 4 * rows * length**2 * width
    return 3 * (2 * layer + 2 * rows * length * width * VOCABULARY)
