"""Many pairs of a job and a layout, as columns of numbers, with the counts that memory and time both follow from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.predicting.job import PRECISIONS, ZERO_STAGES, Choice, Job, micro_batches, uses_ulysses


class Cases:
    """Every attribute has a row for each case and one column, so that it broadcasts over a case's stages."""

    def __init__(self, pairs: Sequence[tuple[Job, Choice]]) -> None:
        places = {job: place for place, job in enumerate(dict.fromkeys(job for job, _ in pairs))}
        jobs = np.array([_numbers(job) for job in places], float)[[places[job] for job, _ in pairs]].T[:, :, None]
        layouts = np.array([_sizes(job, choice) for job, choice in pairs], float).T[:, :, None]
        self.dp, self.tp, self.ep, self.pp, self.cp, self.recomputes, micro_batch, self.ulysses, count = layouts
        layers, self.hidden, heads, kv_heads, head_size, vocabulary, self.sequence = jobs[:7]
        ffn, expert_ffn, experts, self.experts_per_token, self.gated, self.tied = jobs[7:13]
        self.weight_bytes, self.gradient_bytes, self.optimizer_bytes, self.element_bytes = jobs[13:17]
        self.zero, splits_sequence, self.flash, self.dropout, self.gradient_buffer = jobs[17:22]
        self.ranks_per_node, self.unfused = jobs[22:]

        self.micro_batches: Array = count + (count == 0) * np.maximum(self.pp, 2)  # if unknown, the pipeline is full
        self.layers = layers / self.pp  # on one stage
        self.tokens = micro_batch * self.sequence / self.cp  # of one micro-batch, on one rank
        self.sp = np.where(splits_sequence > 0, self.tp, 1)
        # FSDP casts the weights as it gathers them, and the model then computes wholly in their type.
        self.autocasts = (self.weight_bytes > self.element_bytes) & (self.zero < 3)
        self.replicas = self.dp * self.ep * self.cp  # ranks that hold the same dense parameters

        # From here on, everything is one tensor-parallel rank's share.
        self.query_width, self.kv_width = heads * head_size / self.tp, kv_heads * head_size / self.tp
        self.scores = self.tokens * self.sequence * heads / self.tp
        self.rotary = self.sequence / self.cp * head_size  # a table of cosines or sines, which all heads share
        self.logits = self.tokens * vocabulary / self.tp
        self.embedding = vocabulary * self.hidden / self.tp
        self.mlp_width = (2 + self.gated) * (ffn + self.experts_per_token * expert_ffn) / self.tp  # for one token
        attention = 2 * self.hidden * (self.query_width + self.kv_width) + self.hidden * experts
        self.dense_in_layer = attention + (2 + self.gated) * self.hidden * ffn / self.tp + 2 * self.hidden
        self.experts_in_layer = (2 + self.gated) * self.hidden * expert_ffn * experts / (self.tp * self.ep)
        self.in_layer = self.dense_in_layer + self.experts_in_layer
        self.active_in_layer = attention + self.hidden * self.mlp_width  # parameters that one token meets
        self.residual_bytes = self.element_bytes * self.tokens * self.hidden  # before sequence parallelism splits it

    def __len__(self) -> int:
        return len(self.tp)

    def parameters(self, stage: Array) -> tuple[Array, Array]:
        """How many a rank of that stage works with, and how many of those it keeps once they are sharded."""
        tables = (stage == 0) * 1.0 + (stage == self.pp - 1) - self.tied * (self.pp == 1)
        dense = self.layers * self.dense_in_layer + tables * self.embedding
        experts = self.layers * self.experts_in_layer
        return dense + experts, dense / self.replicas + experts / (self.dp * self.cp)

    def saved_bytes(self) -> tuple[Array, Array, Array]:
        """What one layer keeps of one micro-batch for backward: as wide as the model, inside its blocks, and scores."""
        element, routed, autocasts = self.element_bytes, self.experts_per_token, self.autocasts
        # The inputs of two norms and two blocks, and two dropout masks. Under autocast, a norm's input has 4 bytes.
        norm: Array = np.asarray(np.where(autocasts, self.weight_bytes, element))
        # A gated model's RMSNorm, if it is not fused, keeps its input in 4 bytes and also what it has normalized.
        norm = np.where(self.unfused * self.gated > 0, 4 + norm, norm)
        # Autocast makes a copy of a block's input for each of its projections, where those are separate.
        inputs = 2 + self.unfused * self.gated * autocasts * 3
        outer = (2 * norm + inputs * element + 2 * self.dropout) / self.sp
        outer += element * routed * (1 + 1 / self.sp)  # an expert's input and output, for each copy of a token
        # Queries, keys, values and attention's output. Without flash attention, keys and values are repeated.
        inner = 2 * self.query_width + 2 * np.where(self.flash > 0, self.kv_width, self.query_width) + self.mlp_width
        inner += self.unfused * self.gated * self.mlp_width / 3  # the activation's output
        # Softmax keeps 4 bytes. The product keeps a copy of them if they were cast or dropped out.
        score = 4 + np.where((element < 4) | (self.dropout > 0), element, 0) + self.dropout
        scores = (1 - self.flash) * self.scores * score
        return outer * self.tokens * self.hidden, inner * self.tokens * element, scores


def _numbers(job: Job) -> tuple[int, ...]:
    return (
        *(job.layers, job.hidden, job.heads, job.kv_heads, job.head_size, job.vocabulary, job.sequence),
        job.shared_ffn if job.experts else job.ffn,
        *(job.expert_ffn, job.experts, job.experts_per_token, job.gated_mlp, job.tied_embeddings),
        *PRECISIONS[job.precision],
        *(ZERO_STAGES[job.sharding], job.sequence_parallel, job.flash_attention, job.dropout, job.gradient_buffer),
        *(job.ranks_per_node, not job.fused_kernels),
    )


def _sizes(job: Job, choice: Choice) -> tuple[int, ...]:
    return (*choice.key(job), uses_ulysses(job, choice), micro_batches(job, choice) or 0)
