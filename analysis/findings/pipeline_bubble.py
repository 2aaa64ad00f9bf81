"""A pipeline that spends too much of each iteration filling and draining."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from rankprof.analysis.findings.candidate import Candidate, Words
from rankprof.analysis.findings.case import Case
from rankprof.analysis.replay.sample import KINDS
from rankprof.analysis.replay.work import MODEL, Work, numbers_of
from rankprof.analysis.wording import time_text
from rankprof.schema import DATA, FORWARD, OTHER, SEND

_LEAST_SHARE = 0.35  # every pipeline has a bubble. With twice as many micro-batches as stages, it is under this
_FOR_EACH_STAGE = 8  # micro-batches, at which the bubble is about a tenth


@dataclasses.dataclass(frozen=True)
class PipelineBubble(Candidate):
    share: float
    bubble_ns: float
    stages: int
    microbatches: int

    kind, generality, json_keys = "pipeline_bubble", 3, ("share", "microbatches")

    def words(self) -> Words:
        enough, given = (
            _FOR_EACH_STAGE * self.stages,
            f"{self.microbatches} micro-batch{'es' * (self.microbatches > 1)}",
        )
        return Words(
            f"The pipeline's {self.stages} stages are idle for {self.share:.0%} of the time while it fills and drains.",
            [f"With {given}, this bubble takes {time_text(self.bubble_ns)} of each iteration."],
            f"Use {enough} micro-batches per iteration, fewer stages, or an interleaved or zero-bubble schedule.",
            f"Compared with {enough} micro-batches per iteration, "
            "this costs {share} of the time: {lost} of each {whole} iteration.",
        )


def _for_microbatches_ns(work: Work, microbatches: int) -> float:
    """The time that grows with their number. The rest of an iteration comes once, so more of them would share it.

    The last stage has no bubble between its first forward and its last backward. Another stage may be busier, though.
    """
    sample = work.sample
    own_ns, passes_ns = (np.average(each, 0, sample.weights) for each in (work.own_ns, sample.first_to_last_pass_ns))
    # Other code runs after each micro-batch, and once more. A device hides it, unless it holds an unseen forward.
    is_work = sample.series.records[0].device == "cpu" or not own_ns[:, KINDS.index(FORWARD)].any()
    other_ns = is_work * own_ns[:, KINDS.index(OTHER)] / (microbatches + 1)
    # That code and two transfers also follow the last micro-batch.
    passes_ns += other_ns + 2 * np.median(sample.wire_ns[[each.name == SEND for each in sample.transfers]])
    last_ns = min(passes_ns[sample.stages == stage].mean() for stage in np.unique(sample.stages))
    busy_ns = own_ns[:, numbers_of((*MODEL, DATA))].sum(axis=1) + microbatches * other_ns
    return float(max(last_ns, busy_ns.max()))


def find(case: Case) -> Iterator[Candidate]:
    work, sample = case.work, case.sample
    if work is None or not sample.stages.any():
        return
    # With transfers that take no time, what the busiest rank still waits for is the bubble.
    busiest_ns = np.average(work.own_ns.sum(axis=2), 0, sample.weights).max()
    bubble_ns = float(sample.play(wire_ns=np.zeros(len(sample.wire_ns))) - busiest_ns)
    stage_of, stages = dict(zip(case.series.ranks, sample.stages.tolist())), len(np.unique(sample.stages))
    links = [each.link for each in sample.transfers if each.name == SEND and each.link is not None]
    first_sends = [link for link in links if (stage_of[link[0]], stage_of[link[1]]) == (0, 1)]
    if not first_sends or bubble_ns < _LEAST_SHARE * case.measured_ns:
        return
    # A micro-batch may send several tensors, or pass through the first stage several times.
    sends = len(first_sends) / len(set(first_sends)) / len(sample)
    microbatches = max(1, round(min(sends, work.backward_passes(stage=0) or sends)))
    # Stages that wait for another cause, such as a late rank, idle for longer than the schedule makes them.
    bubble_ns = min(bubble_ns, case.measured_ns * (stages - 1) / (microbatches + stages - 1))
    if (share := bubble_ns / case.measured_ns) >= _LEAST_SHARE:
        once_ns = max(bubble_ns, case.measured_ns - _for_microbatches_ns(work, microbatches))
        slowdown = 1 / (1 - once_ns / case.measured_ns * (1 - microbatches / (_FOR_EACH_STAGE * stages)))
        yield PipelineBubble([], slowdown, round(share, 4), bubble_ns, stages, microbatches)
