"""A rank's peak memory: what it always holds, and the most that it adds at one of five moments of an iteration."""

from __future__ import annotations

import functools

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.predicting.cases import Cases
from rankprof.analysis.predicting.posterior import Constants, about, between, nearly_one

_BYTES_PER_LOGIT = 8
PRIORS = {
    "weights": nearly_one,
    "gradients": nearly_one,
    "optimizer": nearly_one,
    # Factors on the tensors that `Cases.saved_bytes` counts.
    "saved": about(1, 1.2),
    "saved_outer": about(1, 1.15),
    "saved_scores": about(1, 1.15),
    "saved_for_context": about(1, 1.6),
    # Unless it is fused, Megatron's rotary embedding keeps new cosines and sines for each layer's queries and keys.
    "saved_rotary": between(-0.5, 1.5),
    # Factors on the gradients of activations that are alive together in one layer's backward.
    "working": about(1, 1.6),
    "working_scores": about(1, 1.5),
    # A logit has 2 bytes and a copy of 4, and some losses make another. PyTorch's own has 4 more, for a gradient.
    "bytes_per_logit": about(_BYTES_PER_LOGIT, 1.4),
    # A weight's new gradient, before it is added to the kept one. Some devices first make a copy of 4 bytes.
    "gradient_copies": between(-0.5, 1.5),
    "optimizer_scratch": between(0, 1.1),  # a fused Adam needs none, and PyTorch's a tensor for each parameter
    "other_bytes": about(64 << 20, 3),  # the libraries' workspaces, masks, rotary tables and the batch
    "spread": lambda normal: 0.003 + about(0.012, 2.2)(normal),  # what the structure misses, as a share
}
_MORE_IF_UNFUSED = 0.1  # plain operators keep some tensors beyond those that are counted
PARTS = ("weights", "gradients", "optimizer", "activations", "logits", "other")


class Memory:
    """`stage` has a row for each case, and a column for each stage that is asked about."""

    def __init__(self, cases: Cases, stage: Array) -> None:
        own, shard = cases.parameters(stage)
        is_first, is_last, element = stage == 0, stage == cases.pp - 1, cases.element_bytes
        in_flight = np.minimum(cases.pp - stage, cases.micro_batches)  # in a 1F1B schedule
        updated, reduced, stored = (np.asarray(np.where(cases.zero >= level, shard, own)) for level in (1, 2, 3))
        outer, inner, scores = cases.saved_bytes()
        tables = own - cases.layers * cases.in_layer
        is_sharded = cases.replicas > 1
        gradients = cases.gradient_bytes * reduced
        # PyTorch's DDP copies gradients into buckets of its own.
        buckets = gradients * (1 - cases.gradient_buffer) * (cases.zero < 2) * is_sharded
        casts = cases.autocasts * element * own  # that autocast keeps
        terms = {
            "weights": cases.weight_bytes * stored,
            # Under ZeRO 3, the layer that runs and the next one are whole, and so are the embeddings.
            "gathered": (cases.zero == 3) * is_sharded * element * (2 * cases.in_layer + tables),
            "unreduced": (cases.zero >= 2) * is_sharded * cases.gradient_bytes * cases.in_layer,
            "gradients": gradients,
            "buckets": buckets,
            "has_gradients": (cases.gradient_buffer > 0) | (cases.micro_batches > 1),  # when a backward begins
            "optimizer": cases.optimizer_bytes * updated,
            "scratch": np.minimum(4, cases.optimizer_bytes / 2) * updated,
            "master_gradients": 4 * updated * (cases.optimizer_bytes == 12) * (cases.gradient_bytes < 4),
            "outer": outer * (1 + _MORE_IF_UNFUSED * cases.unfused),
            "inner": inner * (1 + _MORE_IF_UNFUSED * cases.unfused),
            "scores": scores,
            "context": (cases.cp > 1) * element * cases.tokens * cases.query_width,  # attention's output, twice
            "rotary": 4 * element * cases.rotary,
            "checkpoint": cases.residual_bytes / cases.sp * np.where(cases.autocasts, cases.weight_bytes / element, 1),
            "casts": casts,
            "recomputes": cases.recomputes,
            "layers": cases.layers,
            "in_flight": in_flight,
            "working": element * cases.tokens * cases.mlp_width + cases.residual_bytes,
            "working_scores": (1 - cases.flash) * 8 * cases.scores,
            "head_input": is_last * 2 * cases.residual_bytes / cases.sp,
            "logits": is_last * cases.logits,
            "unfused": cases.unfused,
            "output_layer": is_last * cases.embedding,
            "embedding": is_first * cases.embedding,
            "element": element,
            "copy": 4 * (element < cases.gradient_bytes),
        }
        self._terms = {name: np.asarray(each, np.float32) for name, each in terms.items()}

    def state(self, k: Constants) -> tuple[Array, Array, Array]:
        """The weights, the gradients and the optimizer's state."""
        weights, gradients, optimizer = (k[name] * self._terms[name] for name in PARTS[:3])
        return weights, gradients, optimizer

    def _moments(self, k: Constants) -> list[tuple[Array | float, Array | float, Array | float]]:
        """For each: the gradients, the activations, and the logits or scratch space that are alive then."""
        t = self._terms
        layer = k["saved"] * (k["saved_outer"] * t["outer"] + t["inner"]) + k["saved_scores"] * t["scores"]
        layer = layer + k["saved_for_context"] * t["context"] + np.clip(k["saved_rotary"], 0, 1) * t["rotary"]
        one = t["layers"] * np.where(t["recomputes"] > 0, t["checkpoint"], layer)  # micro-batch
        held = t["in_flight"] * one + (t["casts"] + t["head_input"])
        working = t["recomputes"] * layer + k["working"] * t["working"] + k["working_scores"] * t["working_scores"]
        kept = k["gradients"] * t["gradients"]
        early = kept * t["has_gradients"]
        # Kernels that cannot cast as they go make both kinds of copy, so the logits tell something of the gradients.
        copies = np.clip(k["gradient_copies"] + (k["bytes_per_logit"] - _BYTES_PER_LOGIT) / 4, 0, 1)
        new = t["element"] + copies * t["copy"]  # bytes for each parameter
        in_head = np.maximum(new * t["output_layer"], t["element"] * (t["output_layer"] + t["logits"]))
        return [
            (early, held, (k["bytes_per_logit"] + 4 * t["unfused"]) * t["logits"]),  # the loss
            (early + in_head, held, 0),  # the output layer's backward
            (early + t["unreduced"], held + working, 0),  # the last layer's backward
            (kept + new * t["embedding"], held - one, 0),  # the embedding's backward
            (kept + t["master_gradients"], 0, k["optimizer_scratch"] * t["scratch"]),  # the optimizer's step
        ]

    def peak_bytes(self, k: Constants) -> Array:
        """By draw, case and stage."""
        # Adding a plain 0 would take a pass over every draw of every layout.
        arrays = ([each for each in moment if np.ndim(each)] for moment in self._moments(k))
        t, most = self._terms, functools.reduce(np.maximum, (functools.reduce(np.add, each) for each in arrays))
        always = k["weights"] * t["weights"] + k["optimizer"] * t["optimizer"] + k["other_bytes"]
        return np.asarray(always + (t["gathered"] + t["buckets"]) + most)

    def parts_bytes(self, k: Constants) -> Array:
        """By case, stage and the names in `PARTS`, at the moment of the peak. `k` has one draw."""
        t, (weights, _, optimizer) = self._terms, self.state(k)
        moments = np.array([np.broadcast_arrays(weights, *each)[1:] for each in self._moments(k)])
        at = moments.sum(1).argmax(0)
        gradients, activations, rest = np.take_along_axis(moments, at[None, None], 0)[0]
        parts = weights + t["gathered"], gradients + t["buckets"], optimizer + rest * (at > 0), activations
        return np.asarray(np.stack(np.broadcast_arrays(*parts, rest * (at == 0), k["other_bytes"]), -1)[0])
