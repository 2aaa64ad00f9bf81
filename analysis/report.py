"""The report: all that is said about one run, as plain values. None always means that a value is not known.

Every file, page and terminal view is made from one of these alone. The engine in `figures/` fills it in.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Optional, Protocol

from rankprof.analysis.arrays import Array
from rankprof.analysis.kernel_report import Kernels
from rankprof.schema import Frame, HostMemory, MemorySnapshot, StepPlan

FEWEST_ITERATIONS = 3  # to tell a cause from chance
# With the parts that are recorded, these two make up a phase's step time.
UNMEASURED, GAP_TO_SLOWEST = "unmeasured", "gap_to_slowest"
WALL_SHARES = (
    "training",
    "lost_work",
    "startup",
    "checkpointing",
    "evaluation",
    "hanging",
    "between_attempts",
    "other",
)


class Column(Protocol):
    """A list of integers, in memory or in a file."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> array[int]: ...
    def extend(self, values: Iterable[int], /) -> None: ...


class Slowest(NamedTuple):
    """Each iteration's longest time over the ranks. Inside a job, the median and the 90th percentile are not known."""

    places: Column  # counted from the end of warm-up
    times_ns: Column
    median_ns: float | None
    mean_ns: float
    min_ns: float
    p90_ns: float | None
    max_ns: float


class Extremes(NamedTuple):
    """Of one figure, over the ranks."""

    least: float
    least_rank: int
    median: float
    mean: float
    most: float
    most_rank: int


class Part(NamedTuple):
    ns: float
    waiting_ns: float | None  # for transfers, within that time
    work_ns: float | None  # the rest of it


class RankTimes(NamedTuple):
    """One rank's means for an iteration. Its parts sum to its whole."""

    last_iteration: int
    whole: Part
    parts: dict[str, Part]
    counts: dict[str, float | None]
    stepping_share: float  # of the iterations, in which it generates or denoises


class Straggler(NamedTuple):
    """The rank that keeps working longer than any other of its stage, beside the median of those others."""

    rank: int
    own: Part
    others: Part


class Account(NamedTuple):
    """What the device did. On the CPU nothing is idle. Without detail, computing cannot be told from waiting."""

    computing_ns: float | None
    waiting_ns: float | None  # for a transfer
    idle_ns: float  # the host had given it nothing


class Site(NamedTuple):
    """Where the host spent some time."""

    location: Frame | None  # the innermost frame of the user's own code
    inside: Frame | None  # the function of a library that it was in, if any


class Function(NamedTuple):
    site: Site  # its costliest line
    ns: float


class OtherWork(NamedTuple):
    """The part `other`, where the device computes much in it."""

    gaps_ns: dict[tuple[str, str], float]  # by the parts before and after, longest first. They sum to the part's time
    site: Site | None  # at which the host spends most of its time meanwhile


class Breakdown(NamedTuple):
    """Where an iteration's time goes, as a mean over the iterations and the ranks."""

    whole: Account
    parts: dict[str, Account]
    idle_causes_ns: dict[str, float]
    functions: list[Function]  # that fill the part `other`; on the CPU, all the time outside the model. Costliest first
    idle_is_upper_bound: bool  # short kernels may fill much of the idle time, and computing is then a lower bound
    other_work: OtherWork | None


class ExpertLayer(NamedTuple):
    """Tokens in an iteration, by rank."""

    name: str
    sent: dict[int, float]
    received: dict[int, float]


class StackProfile(NamedTuple):
    """One rank's stacks, with the mean time of each in an iteration, and how much of it the device was idle."""

    rank: int
    stacks: list[tuple[Frame, ...]]
    times_ns: list[float]
    idle_ns: list[float] | None


class Steps(NamedTuple):
    """Means over the iterations and the ranks."""

    of: str  # `generation` or `denoising`
    per_iteration: float
    first_ns: float | None  # the time to the first token, in inference
    each_ns: float | None


class Phase(NamedTuple):
    """Its figures are over the iterations after warm-up that every recorded rank timed."""

    name: str
    given_name: str  # without the number of a repeated benchmark
    dtype: str | None
    iterations: int
    gated: int  # how many of them were between barriers
    unheard: list[int]  # ranks that may have run it unrecorded. If there are any, the times are not the job's
    # The largest of the ranks' mean times. If all iterations were gated, it is the mean of `slowest`.
    step_ns: float | None
    slowest: Slowest | None
    parts: dict[str, Part]  # means over the ranks, which sum to the step time
    counts: dict[str, float | None]  # the whole job's tokens, samples and so on, in an iteration
    rates: dict[str, float | None]  # the same in a second
    mfu: float | None  # the rate of the model's FLOPs, over the peak of all the job's devices
    hfu: float | None  # the same, with recomputation
    steps: Steps | None
    ranks: dict[int, RankTimes]
    waiting: Extremes | None
    straggler: Straggler | None
    breakdown: Breakdown | None = None  # the exports do without it


class Rank(NamedTuple):
    host: str
    device: str
    state: str  # what it is doing, or how it ended
    peak_bytes: int | None  # so far
    has_reached_peak: bool
    reserved_bytes: int | None  # the most that it held, with the allocator's cache
    at_peak: MemorySnapshot | None
    device_peaks: dict[str, int]  # by label, if its models are on several devices


class StepTimes(NamedTuple):
    comm_ns: Optional[float]
    compute_ns: Optional[float]
    wait_ns: Optional[float]
    total_ns: Optional[float]


class RingMean(NamedTuple):
    """The mean of one rank's passes with one schedule, over the whole run."""

    rank: int
    phase: str
    direction: str
    recomputed: bool
    method: str
    schedule: tuple[StepPlan, ...]
    steps: list[StepTimes]
    whole_pass: StepTimes  # transfers of different steps can overlap, so comm may exceed the total
    spent_ns: float  # in all such passes


class RingStep(NamedTuple):
    direction: str
    step: int
    times: StepTimes  # the medians over the ranks
    wait: Extremes | None


class RingProfile(NamedTuple):
    """At most one mean for each rank and direction."""

    name: str  # of its files
    about: str
    means: list[RingMean]
    steps: list[RingStep]


class Finding(NamedTuple):
    kind: str
    ranks: list[int]
    slowdown: float | None
    message: str
    evidence: list[str]
    advice: str
    details: dict[str, Any]  # further keys of the JSON
    problem: str  # the message's first part: what is wrong
    cost: str  # its second: what that costs, or empty if that is not known. The advice is its third
    location: Frame | None = None


class Replay(NamedTuple):
    iterations: int
    measured_ns: float
    replayed_ns: float
    error: float  # a share of the measured time


class Diagnosis(NamedTuple):
    verdict: str
    findings: list[Finding]
    is_healthy: bool  # there was enough to judge by, and nothing was found or left in doubt
    slowdown: float | None
    replay: Replay | None


class Map(NamedTuple):
    """By row and column. Each cell gives the rank and the iteration or step that its value is from."""

    value_ns: Array
    rank: Array
    column: Array
    row_starts: list[int]
    column_starts: list[int]
    pooled: bool


class Line(NamedTuple):
    """Over the ranks, for each point."""

    median: Array
    most: Array
    rank: Array


class Module(NamedTuple):
    name: str
    mean_ns: list[float]  # forward, backward and recomputation
    slowest_rank: int
    slowest_ns: float


class Stage(NamedTuple):
    """Means over the ranks of one pipeline stage."""

    number: int
    ranks: list[int]
    whole: Part
    parts: dict[str, Part]


class RingTimes(NamedTuple):
    ranks: list[int]
    times_ns: Array  # by step, rank and field of `StepTimes`


class Link(NamedTuple):
    """The transfers of one size from one rank to another."""

    sender: int
    receiver: int
    size_bytes: int | None
    between_hosts: bool
    wire_ns: float  # their median


class Call(NamedTuple):
    """One box of a flame graph. Its time includes that of its callees."""

    frame: Frame | None  # None for the root
    is_own: bool  # the user's code, as against a library's
    ns: float
    callees: list[Call]


class IdleLine(NamedTuple):
    site: Site
    part: str
    cause: str  # of most of its time
    ns: float


class Idle(NamedTuple):
    """Where the host was while the device was idle, in a mean iteration. On the CPU, where it was at any time."""

    root: Call
    lines: list[IdleLine]  # costliest first


class Charts(NamedTuple):
    """The main phase and the rings, thinned to what a page can draw. In an array, NaN stands for None."""

    numbers: Array  # of the iterations that are drawn as points
    spikes: Array
    points: dict[str, Line]  # `time`, and each part
    memory_numbers: Array
    memory: Line
    maps: dict[str, Map]
    rings: list[RingTimes]  # for the report's first rings
    modules: list[Module]
    stages: list[Stage]  # none without a pipeline
    links: list[Link]
    idle: Idle | None
    stray_bytes: dict[int, int]  # what each rank holds on the devices of others, if anything
    host_memory: dict[int, list[HostMemory]]  # of some of the blamed ranks
    medians_ns: dict[str, float | None]  # over the ranks: `time`, `work`, `waiting` and each part


class Role(NamedTuple):
    name: str
    processes: int
    run_ids: list[str]
    status: str  # the worst of its runs'
    busy_share: float | None  # a mean over its processes
    pacing: tuple[float, str, int] | None = None  # the process that sets its pace: that share, its run's id and rank
    bounds_the_job: bool = False


class Attempt(NamedTuple):
    run_id: str
    status: str
    start_ns: int  # Unix time
    iterations: int
    times_ns: dict[str, float]  # by the names in `WALL_SHARES`. They sum to its wall time
    ended_by: str | None  # if it failed
    hosts: list[str]  # of the ranks that failed first


class CheckpointAdvice(NamedTuple):
    cost_ns: float  # of one checkpoint
    interval_ns: float  # of training between two, as it was
    best_interval_ns: float
    lost_share: float  # that checkpoints and lost work took
    least_lost_share: float  # that they are expected to take at the best interval


class Goodput(NamedTuple):
    attempts: list[Attempt]
    times_ns: dict[str, float]
    recurring_hosts: dict[str, int]  # how many attempts each of them ended
    advice: CheckpointAdvice | None
    notes: list[str]
    is_upper_bound: bool  # some of what counts as training may be lost work


class RunEntry(NamedTuple):
    """One line in a list of runs."""

    run_id: str
    status: str
    start_ns: int
    wall_ns: int
    world_size: int
    config: str
    script: str | None
    role: str | None
    phase: str | None
    iterations: int


class Report(NamedTuple):
    id: str
    config: str
    status: str
    world_size: int
    pp_size: int
    missing_ranks: list[int]
    meta: dict[str, Any]  # the user's, or else what was detected
    meta_is_given: bool
    ranks: dict[int, Rank]
    peak: Extremes | None
    phases: list[Phase]
    main: Phase | None  # `train` if there is one, and otherwise the phase that took most time
    rings: list[RingProfile]
    notes: list[str]
    diagnosis: Diagnosis | None = None  # the exports do without the rest
    charts: Charts | None = None
    experts: Sequence[ExpertLayer] = ()
    wall_ns: dict[str, float] | None = None  # the run's whole time, by the names in `WALL_SHARES`
    roles: Sequence[Role] = ()  # of its job, busiest first
    earlier_attempts: Sequence[tuple[str, str]] = ()  # the id and the status of each, oldest first
    kernels: Kernels | None = None  # from its captures


class TraceReport(NamedTuple):
    """For kernel traces and Flight Recorder dumps that come with no run."""

    config: str
    world_size: int | None
    missing_ranks: list[int]
    diagnosis: Diagnosis
    kernels: Kernels
    notes: list[str]
