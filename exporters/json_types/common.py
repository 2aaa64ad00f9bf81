"""The keys that several commands share."""

from typing import Annotated, Optional, TypedDict

from msgspec import Meta

from rankprof.schema import CRASHED, FINISHED, HUNG, INCOMPLETE, OUT_OF_MEMORY, RUNNING, STOPPED


def about(description: str, *choices: object) -> Meta:
    """Describes a key. If there are choices, its value is always one of them."""
    return Meta(description=description, extra_json_schema={"enum": list(choices)} if choices else None)


STATUSES = FINISHED, RUNNING, HUNG, STOPPED, OUT_OF_MEMORY, CRASHED, INCOMPLETE

Version = Annotated[int, about("The version of these keys.", 1)]
RunId = Annotated[str, about("The run's id, which is the name of its folder.")]
Status = Annotated[str, about("Whether the run is still going, or how it ended.", *STATUSES)]
Config = Annotated[str, about("The label of the layout, such as `dp4-tp2-pp1-cp1-noRC`.")]
WorldSize = Annotated[int, about("The number of ranks in the job.")]
Notes = Annotated[list[str], about("Sentences that qualify the figures.")]
Start = Annotated[float, about("When its first process started, in seconds of Unix time.")]


class Location(TypedDict):
    """A line of source code."""

    file: Annotated[str, about("The file's path.")]
    line: Annotated[int, about("The line's number, counted from 1.")]
    function: Annotated[str, about("The function's name.")]


class Shares(TypedDict):
    """Where the wall time went. Each share is from 0 to 1, and they sum to 1."""

    training: Annotated[float, about("The share of iterations that were kept.")]
    lost_work: Annotated[float, about("The share of iterations after the checkpoint that the job went on from.")]
    startup: Annotated[float, about("The share before the first iteration, with that iteration's extra time.")]
    checkpointing: Annotated[float, about("The share in which any rank's training thread was saving.")]
    evaluation: Annotated[float, about("The share of iterations of other phases than training.")]
    hanging: Annotated[float, about("The share in which the job made no progress.")]
    between_attempts: Annotated[float, about("The share between one attempt's end and the next one's start.")]
    other: Annotated[float, about("The remaining share, which includes shutting down.")]


class WallTime(TypedDict):
    wall_s: Annotated[Optional[float], about("The time from the first process's start to the last one's end, in s.")]
    shares: Annotated[Optional[Shares], about("Where that time went.")]
