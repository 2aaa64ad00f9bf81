"""A training job apart from its layout: the shape of its transformer, its batch, and how it is trained."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from rankprof.analysis.runs.layout import AXES, Layout


class Refusal(Exception):
    """Nothing can be predicted. Its message is one line that says why."""


class Precision(NamedTuple):
    """Bytes for each parameter, and for each element of an activation."""

    weight: int
    gradient: int
    optimizer: int  # Adam's two moments, and the master weight if there is one
    activation: int


PRECISIONS = {
    "mixed": Precision(2, 4, 12, 2),
    "mixed_half_gradients": Precision(2, 2, 12, 2),
    "autocast": Precision(4, 4, 8, 2),
    "half": Precision(2, 2, 4, 2),
    "fp32": Precision(4, 4, 8, 4),
}
ZERO_STAGES = {"none": 0, "zero1": 1, "zero2": 2, "zero3": 3, "fsdp": 3}
WORDS = {"precision": tuple(PRECISIONS), "sharding": tuple(ZERO_STAGES), "context_parallel": ("ulysses", "ring")}
SWITCHES = (
    *("tied_embeddings", "gated_mlp", "dropout"),
    *("sequence_parallel", "flash_attention", "fused_kernels", "gradient_buffer"),
)
NEEDED = ("layers", "hidden", "heads", "ffn", "vocabulary", "sequence")
BATCHES = ("global_batch", "micro_batches")
# What a large Megatron job usually has. A prediction lists those that it had to assume.
USUAL = {
    "micro_batch": 1,
    "precision": "mixed",
    "sharding": "zero1",
    "sequence_parallel": True,
    "flash_attention": True,
    "fused_kernels": True,
    "gated_mlp": True,
    "tied_embeddings": False,
}


class Job(NamedTuple):
    """Its fields are the keys of a sweep file's `[model]`."""

    layers: int
    hidden: int
    heads: int
    ffn: int
    vocabulary: int
    sequence: int
    kv_heads: int
    head_size: int
    expert_ffn: int
    micro_batch: int
    precision: str
    sharding: str
    sequence_parallel: bool
    flash_attention: bool
    fused_kernels: bool  # otherwise RMSNorm, SwiGLU and the loss are plain operators, as in Hugging Face's models
    gated_mlp: bool
    tied_embeddings: bool
    gradient_buffer: bool  # gradients stay allocated between iterations
    dropout: bool = False
    experts: int = 0
    experts_per_token: int = 0
    shared_ffn: int = 0
    global_batch: int | None = None
    micro_batches: int | None = None  # that each replica runs in an iteration, where the global batch is not fixed
    context_parallel: str | None = None  # None is Ulysses where the heads allow it, and otherwise a ring
    ranks_per_node: int = 8


class Choice(NamedTuple):
    """One point of a grid: a layout, and its micro-batch if the grid varies that."""

    layout: Layout
    micro_batch: int | None = None

    @property
    def label(self) -> str:
        if self.micro_batch is None:
            return self.layout.label
        sizes, _, ending = self.layout.label.rpartition("-")
        return f"{sizes}-mb{self.micro_batch}-{ending}"

    def ranks(self, axes: tuple[str, ...] = AXES) -> int:
        return math.prod(self.sizes) if axes is AXES else self.layout.ranks(axes)

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """In the order of `AXES`. The job has `dp` times `ep` replicas."""
        dp, tp, ep, pp, cp, _ = self.layout
        return dp or 1, tp or 1, ep or 1, pp or 1, cp or 1

    def key(self, job: Job) -> tuple[int, ...]:
        """The same however the label is spelled."""
        return (*self.sizes, bool(self.layout.recomputes), self.micro_batch or job.micro_batch)


def is_valid(key: str, value: object) -> bool:
    if key in WORDS:
        return value in WORDS[key]
    if key in SWITCHES:
        return type(value) is bool
    return key in Job._fields and type(value) is int and 1 <= value <= 10**9


def contradictions(given: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each with the key to blame. Any key may still be missing."""
    if given.get("heads", 0) % given.get("kv_heads", 1):
        yield "kv_heads", f"kv_heads = {given['kv_heads']} does not divide heads = {given['heads']}"
    if given.get("experts_per_token", 0) > given.get("experts", math.inf):
        yield "experts_per_token", f"experts_per_token is more than experts = {given['experts']}"


def job_from(given: Mapping[str, Any]) -> Job:
    if "uncovered" in given:
        raise Refusal(f"the job has {given['uncovered']}, which the prediction does not cover")
    values = {**USUAL, **given}
    if "expert_ffn" in values and "experts" in values:
        values.setdefault("ffn", values["expert_ffn"])
    if missing := [key for key in NEEDED if key not in values]:
        sources = "give them under [model], name a config.json there, or learn from a Megatron or Hugging Face run"
        raise Refusal(f"the model's shape lacks {', '.join(missing)}; {sources}")
    if "head_size" not in values and values["hidden"] % values["heads"]:
        raise Refusal(f"heads = {values['heads']} does not divide hidden = {values['hidden']}; give head_size")
    values.setdefault("head_size", values["hidden"] // values["heads"])
    values.setdefault("kv_heads", values["heads"])
    values.setdefault("expert_ffn", values["ffn"])
    values.setdefault("gradient_buffer", values["precision"].startswith("mixed"))
    for _, cause in contradictions(values):
        raise Refusal(cause)
    if ("experts" in values) != ("experts_per_token" in values):
        raise Refusal("a mixture of experts needs both experts and experts_per_token")
    return Job(**values)


def uses_ulysses(job: Job, choice: Choice) -> bool:
    _, tp, _, _, cp = choice.sizes
    return cp > 1 and (job.context_parallel == "ulysses" or (not job.context_parallel and job.heads % (tp * cp) == 0))


def micro_batches(job: Job, choice: Choice) -> int | None:
    dp, _, ep, _, _ = choice.sizes
    if job.global_batch is None:
        return job.micro_batches
    return job.global_batch // (dp * ep * (choice.micro_batch or job.micro_batch))


def why_not(job: Job, choice: Choice) -> str | None:
    """Why the job cannot run in this layout, or the model does not cover it."""
    dp, tp, ep, pp, cp = choice.sizes
    if ep > 1 and not job.experts:
        return "ep is over 1, and the model has no experts"
    for name, size, key in (
        ("pp", pp, "layers"),
        ("tp", tp, "heads"),
        ("tp", tp, "kv_heads"),
        ("ep", ep, "experts"),
        ("cp", cp, "sequence"),
        ("tp x cp", tp * cp if job.context_parallel == "ulysses" else 1, "heads"),
        ("replicas x micro_batch", dp * ep * (choice.micro_batch or job.micro_batch), "global_batch"),
    ):
        if (getattr(job, key) or 0) % size:
            return f"{name} does not divide {key} = {getattr(job, key)}"
    if pp > 1 and ZERO_STAGES[job.sharding] > 1:
        return f"a pipeline with {job.sharding} is not covered, as frameworks differ in what they keep gathered"
    return None
