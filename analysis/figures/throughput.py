"""The whole job's tokens, samples and FLOPs, from those of ranks that may share them."""

from __future__ import annotations

import collections
import statistics

from rankprof.analysis.runs.detection import coordinates_of
from rankprof.analysis.runs.run import Run


def job_count(run: Run, name: str, by_rank: dict[int, float | None]) -> float | None:
    """`name` is one of `COUNTS`. It is None if no rank has it, or if it is not known which ranks share it.

    Steps are a mean over the ranks, and the rest are sums.
    """
    counts, label = {rank: count or 0 for rank, count in by_rank.items()}, run.label
    if run.missing_ranks or all(count is None for count in by_rank.values()):
        return None
    if name == "steps":
        return statistics.fmean(count for count in by_rank.values() if count is not None)
    if name == "hardware_flops" and None in by_rank.values():
        return None
    if name.endswith("flops") or len(counts) == 1:
        return sum(counts.values())
    layout = label.detected.layout if label.detected.layout.sizes or label.contradiction else label.layout
    # Ranks that differ only on these axes work on the same ones. A ring's masks may be of whole sequences or of parts.
    shared = ("tp", "pp", "cp") if name == "samples" else ("tp", "pp")
    places = {record.rank: coordinates_of(record) for record in run.records if record.rank in counts}
    split = [axis for axis in shared if layout.ranks((axis,)) > 1 or any(each.get(axis) for each in places.values())]
    all_placed = len({tuple(sorted(place.items())) for place in places.values()}) == len(places)
    unshared = label.detected.whole_samples if name == "samples" else label.detected.whole_models
    if not (layout.sizes or all_placed or unshared) or (name == "real_tokens" and layout.ranks(("cp",)) > 1):
        return None
    if label.detected.splits_layers and layout.ranks(shared) == 1:
        return None
    if not all(axis in place for place in places.values() for axis in split):
        # With a label alone, each rank that counted stands for one share of the batch.
        counted = [count for count in counts.values() if count]
        return sum(counted) / max(len(counted), 1) * len(counts) / layout.ranks(shared)
    # Each slice of the model sees every token once. Some, such as a pipeline's later stages, may count none.
    slices: dict[tuple[int, ...], float] = collections.defaultdict(float)
    for rank, count in counts.items():
        slices[tuple(places[rank][axis] for axis in split)] += count
    return max(slices.values())
