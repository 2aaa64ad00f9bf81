"""The keys of `rankprof goodput --json` and `rankprof list --json`."""

from typing import Annotated, Optional, TypedDict

from rankprof.exporters.json_types.common import (
    Config,
    Notes,
    RunId,
    Start,
    Status,
    Version,
    WallTime,
    WorldSize,
    about,
)


class AttemptFacts(TypedDict):
    run_id: RunId
    status: Status
    iterations: Annotated[int, about("The number of training iterations that it finished.")]
    ended_by: Annotated[Optional[str], about("What ended it, in words, if it failed.")]
    hosts: Annotated[list[str], about("The hosts of the ranks that failed first.")]
    start_s: Start


class Attempt(AttemptFacts, WallTime):
    """One run of a job that may have been restarted."""


class Attempts(TypedDict):
    version: Version
    attempts: Annotated[list[Attempt], about("The job's attempts, oldest first.")]


class Goodput(Attempts, WallTime):
    """What `rankprof goodput --json` prints."""

    is_upper_bound: Annotated[
        bool, about("Whether some `training` may be `lost_work`, as it is not known where an attempt resumed.")
    ]
    recurring_hosts: Annotated[dict[str, int], about("How many attempts a host ended, for hosts that ended several.")]
    checkpoint_s: Annotated[Optional[float], about("The mean time of one checkpoint, in s.")]
    checkpoint_interval_s: Annotated[Optional[float], about("The usual time of training between checkpoints, in s.")]
    best_checkpoint_interval_s: Annotated[Optional[float], about("The interval that would lose least time, in s.")]
    notes: Notes


class ListedRun(TypedDict):
    """One run in a folder."""

    run_id: RunId
    status: Status
    world_size: WorldSize
    config: Config
    script: Annotated[Optional[str], about("The script or module that the job ran.")]
    role: Annotated[Optional[str], about("The roles of its processes, joined by commas.")]
    phase: Annotated[Optional[str], about("`train` if the run has that phase, and otherwise its first phase.")]
    iterations: Annotated[int, about("The most iterations of that phase that any rank finished, with warm-up.")]
    start_s: Start
    wall_s: Annotated[float, about("The time from then to its last sign of life, in s.")]


class RunList(TypedDict):
    """What `rankprof list --json` prints."""

    version: Version
    runs: Annotated[list[ListedRun], about("The runs, oldest first.")]
