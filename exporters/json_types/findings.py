"""The keys of a finding. A key that a finder adds through `json_keys` or `details` goes into `FindingDetails`."""

from typing import Annotated, Optional, TypedDict

from rankprof.exporters.json_types.common import Location, about


class FindingDetails(TypedDict, total=False):
    location: Annotated[Location, about("The line of your code that is to blame.")]
    stage: Annotated[int, about("The pipeline stage, counted from 0.")]
    part: Annotated[str, about("The part of the iteration, such as `backward`.")]
    host: Annotated[str, about("The host that the blamed ranks or links have in common.")]
    is_upper_bound: Annotated[
        bool, about("It is true if a fix may gain less than `slowdown` says. The evidence says why.")
    ]
    held_up_by: Annotated[str, about("What holds a slow rank up.", "host", "device")]
    cause: Annotated[
        str,
        about(
            "A part, a phase, a cause of idle time, `out_of_data`, `left_loop`, `late_start`, `lone_call` or "
            "`host_memory`."
        ),
    ]
    iteration: Annotated[int, about("The iteration of a failure, or the first of a slow stretch.")]
    spans: Annotated[list[str], about("The spans that were open at a failure.")]
    stack: Annotated[list[str], about("The stack of the rank that stopped first.")]
    waiting_ranks: Annotated[list[int], about("The ranks that waited for those that stopped first.")]
    batches: Annotated[int, about("The number of batches that a rank's data gave before it ended.")]
    count: Annotated[int, about("The number of reads, compilations, reductions or allocator retries.")]
    reason: Annotated[str, about("Why a function was compiled again.")]
    share: Annotated[float, about("The share of an iteration, from 0 to 1, in the bubble or the longest generation.")]
    microbatches: Annotated[int, about("The number of micro-batches in an iteration of the pipeline.")]
    layer: Annotated[str, about("The layer whose router overloads some experts.")]
    switch: Annotated[str, about("The debugging switch that is on.")]
    group: Annotated[str, about("The process group that hangs, from Flight Recorder dumps.")]
    group_ranks: Annotated[list[int], about("The ranks of that group.")]
    operation: Annotated[str, about("The operation in which that group hangs.")]
    sequence: Annotated[Optional[int], about("That operation's number in the group. A send or a receive has none.")]


class FindingWords(TypedDict):
    kind: Annotated[str, about("The kind of finding, such as `slow_rank`. Programs should test this, not the words.")]
    ranks: Annotated[list[int], about("The ranks to blame. It is empty if no rank stands out.")]
    message: Annotated[str, about("The problem, its cost and the advice, as one text.")]
    problem: Annotated[str, about("What is wrong.")]
    cost: Annotated[str, about("What that costs, in words. It is empty if the cost is not known.")]
    slowdown: Annotated[Optional[float], about("The iteration time over that without this cause. 1.5 is 50% longer.")]
    evidence: Annotated[list[str], about("The measurements on which the finding rests, in words.")]
    advice: Annotated[str, about("What to do.")]


class Finding(FindingWords, FindingDetails):
    """One thing that is wrong. An optional key is there only where it applies."""
