"""Causal ring attention, forward and backward, with rankprof's markers.

Each rank holds one consecutive block of the sequence. Keys and values travel round the ring, and the softmax is
accumulated block by block through its log-sum-exp. In backward, each block's gradient travels home after it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import rankprof


class Transfer:
    """Sends a tensor to the next rank, and receives the previous rank's."""

    def __init__(self, outgoing: Tensor, tag: int) -> None:
        rank, size = dist.get_rank(), dist.get_world_size()
        self._outgoing, self._incoming = outgoing, torch.empty_like(outgoing)
        send = dist.P2POp(dist.isend, outgoing, (rank + 1) % size, tag=tag)
        receive = dist.P2POp(dist.irecv, self._incoming, (rank - 1) % size, tag=tag)
        self._works = dist.batch_isend_irecv([send, receive])

    def wait(self) -> Tensor:
        for work in self._works:
            work.wait()
        return self._incoming


def _scores(query: Tensor, key: Tensor, own_block: bool) -> Tensor:
    scores: Tensor = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
    if own_block:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, float("-inf"))
    return scores


class RingAttention(torch.autograd.Function):
    """Takes and gives tensors of shape (batch, heads, this rank's tokens, head size)."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rank, size = dist.get_rank(), dist.get_world_size()
        kv = torch.stack([key, value])
        output, log_sum = torch.zeros_like(query), torch.full_like(query[..., :1], float("-inf"))
        with rankprof.ring_pass("fwd") as ring:
            for index in range(size):
                with ring.step() as step:
                    if index + 1 < size:
                        with step.communicate("kv"):
                            next_kv = Transfer(kv, tag=0)
                    if index <= rank:  # later steps bring blocks from this rank's future
                        with step.compute((0, index)):
                            scores = _scores(query, kv[0], own_block=index == 0)
                            merged = torch.logaddexp(log_sum, scores.logsumexp(-1, keepdim=True))
                            output = output * (log_sum - merged).exp() + (scores - merged).exp() @ kv[1]
                            log_sum = merged
                    if index + 1 < size:
                        with step.wait():
                            kv = next_kv.wait()
        ctx.save_for_backward(query, key, value, output, log_sum)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rank, size = dist.get_rank(), dist.get_world_size()
        query, key, value, output, log_sum = ctx.saved_tensors
        d_output, kv = gradients[0], torch.stack([key, value])
        d_query, correction = torch.zeros_like(query), (d_output * output).sum(-1, keepdim=True)
        next_d_kv: Transfer | None = None
        with rankprof.ring_pass("bwd") as ring:
            for index in range(size):
                with ring.step() as step:
                    d_kv = torch.zeros_like(kv)
                    if index + 1 < size:
                        with step.communicate("kv"):
                            next_kv = Transfer(kv, tag=0)
                    if index <= rank:
                        with step.compute((0, index)):
                            weights = (_scores(query, kv[0], own_block=index == 0) - log_sum).exp()
                            d_scores = weights * (d_output @ kv[1].transpose(-1, -2) - correction)
                            d_scores *= query.shape[-1] ** -0.5
                            d_query += d_scores @ kv[0]
                            d_kv[0] = d_scores.transpose(-1, -2) @ query
                            d_kv[1] = weights.transpose(-1, -2) @ d_output
                    with step.wait():
                        if next_d_kv is not None:
                            d_kv += next_d_kv.wait()
                        if index + 1 < size:
                            kv = next_kv.wait()
                    with step.communicate("dkv"):
                        next_d_kv = Transfer(d_kv, tag=1)
            assert next_d_kv is not None
            d_key, d_value = next_d_kv.wait()
        return d_query, d_key, d_value
