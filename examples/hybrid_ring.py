"""Hybrid ring attention on a 2 x 2 grid of ranks: queries travel along rows, keys and values along columns.

    torchrun --standalone --nproc-per-node 4 examples/hybrid_ring.py

Each rank computes its row's two query blocks against its column's two key-value blocks. A step may send several
payloads and compute several blocks, and backward has more steps than forward.
"""

from __future__ import annotations

from typing import Any, Callable

import devices
import torch
import torch.distributed as dist
from torch import Tensor

import rankprof

ROW, COLUMN = 1, 2  # a partner's rank differs from ours in this bit
TOKENS, SIZE = 256, 32


def swap(outgoing: Tensor, direction: int) -> Callable[[], Tensor]:
    """Starts an exchange with a partner. Calling the result waits for the partner's tensor."""
    partner, outgoing = dist.get_rank() ^ direction, outgoing.contiguous()
    incoming = torch.empty_like(outgoing)
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, outgoing, partner), dist.P2POp(dist.irecv, incoming, partner)]
    )

    def wait() -> Tensor:
        for work in works:
            work.wait()
        return incoming

    return wait


def attend(query: Tensor, kv: Tensor) -> Tensor:
    """One block's output, with its log-sum-exp as a last column."""
    scores = query @ kv[0].T / SIZE**0.5
    return torch.cat([scores.softmax(-1) @ kv[1], scores.logsumexp(-1, keepdim=True)], -1)


def merge(*blocks: Tensor) -> Tensor:
    outputs, log_sums = torch.stack(blocks).split(SIZE, -1)
    return torch.cat([(log_sums.softmax(0) * outputs).sum(0), log_sums.logsumexp(0)], -1)


def gradients(packed: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    """One block's gradients for its query and its keys and values."""
    query, d_output, output, log_sum = packed.split(SIZE, -1)
    weights = (query @ kv[0].T / SIZE**0.5 - log_sum).exp()
    d_scores = weights * (d_output @ kv[1].T - (d_output * output).sum(-1, keepdim=True)) / SIZE**0.5
    return d_scores @ kv[0], torch.stack([d_scores.T @ query, weights.T @ d_output])


class HybridAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, kv: Tensor) -> Tensor:
        with rankprof.ring_pass("fwd") as ring:
            with ring.step() as step:
                with step.communicate("q"):
                    await_query = swap(query, ROW)
                with step.communicate("kv"):
                    await_kv = swap(kv, COLUMN)
                with step.compute((0, 0)):
                    own = attend(query, kv)
                with step.wait():
                    other_query, other_kv = await_query(), await_kv()
            with ring.step() as step:
                with step.compute((1, 0)):
                    theirs = attend(other_query, kv)
                with step.compute((1, 1)):
                    theirs = merge(theirs, attend(other_query, other_kv))
            with ring.step() as step:
                with step.communicate("out"):
                    await_output = swap(theirs, ROW)
                with step.compute((0, 1)):
                    own = merge(own, attend(query, other_kv))
                with step.wait():
                    returned = await_output()
        result = merge(own, returned)
        ctx.save_for_backward(query, kv, result)
        return result[:, :SIZE].clone()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        query, kv, result = ctx.saved_tensors
        packed = torch.cat([query, d_output, result], -1)
        with rankprof.ring_pass("bwd") as ring:
            with ring.step() as step:
                with step.communicate("q"):
                    await_packed = swap(packed, ROW)
                with step.communicate("kv"):
                    await_kv = swap(kv, COLUMN)
                with step.compute((0, 0)):
                    d_query, d_kv = gradients(packed, kv)
                with step.wait():
                    other_packed, other_kv = await_packed(), await_kv()
            with ring.step() as step:
                with step.compute((0, 1)):
                    more_d_query, d_other_kv = gradients(packed, other_kv)
                with step.compute((1, 1)):
                    d_other_query, more_d_other_kv = gradients(other_packed, other_kv)
            with ring.step() as step:
                with step.communicate("dkv"):
                    await_d_kv = swap(d_other_kv + more_d_other_kv, COLUMN)
                with step.compute((1, 0)):
                    more_d_other_query, more_d_kv = gradients(other_packed, kv)
            with ring.step() as step:
                with step.communicate("dq"):
                    await_d_query = swap(d_other_query + more_d_other_query, ROW)
                with step.wait():
                    return d_query + more_d_query + await_d_query(), d_kv + more_d_kv + await_d_kv()


device = devices.start()
if not dist.is_initialized() or dist.get_world_size() != 4:
    raise SystemExit("run it under torchrun, with four ranks")
whole = torch.randn(3, 4 * TOKENS, SIZE).to(device).requires_grad_()
mine = slice(dist.get_rank() * TOKENS, (dist.get_rank() + 1) * TOKENS)
with rankprof.profile(config="dp1-tp1-pp1-cp4-noRC"):
    for _ in rankprof.iterate(range(8)):
        share = whole[:, mine].detach().requires_grad_()
        HybridAttention.apply(share[0], share[1:]).square().sum().backward()

attend(whole[0], whole[1:])[:, :SIZE].square().sum().backward()
if dist.get_rank() == 0:
    print(f"gradients differ from plain attention's by {(share.grad - whole.grad[:, mine]).abs().max().item():.7f}")
devices.finish()
