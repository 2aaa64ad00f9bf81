"""What a rank's record holds. `docs/record.md` gives its form on disk.

This is all that the code which writes records shares with the code which reads them.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, NamedTuple, Optional, Union

FORMAT = "rankprof"
FORMAT_VERSION = 2

# The link to a folder's newest run. Jobs use the first name themselves, so it is only for folders named after us.
LATEST_LINK, PREFIXED_LATEST_LINK = "latest", "rankprof-latest"
RECORD_PATTERN = "rank-*.jsonl"
SIGTERM_SUFFIX = ".sigterm"  # of the file beside a record into which that signal writes a stack

DIGEST_FOLDER = ".digests"
# It has a file for each rank that has closed its record. A process may leave its exit status there, as one byte.
CLOSED_FOLDER = ".closed"
CAPTURE_REQUEST, CAPTURE_FOLDER = "capture-request", "captures"
RANGE_PREFIX = "rankprof: "  # of our ranges in a capture whose profiler would file them as operators
SHAPES, PYTHON_STACKS = CAPTURE_EXTRAS = "shapes", "stacks"  # what a capture records only on request

DROPPED_LINES = "dropped_lines"  # a fact
# Kinds of incident. The last is an exception that the job was handling when the one that ended it was raised.
PROFILER_ERROR, EXCEPTION, EARLIER_EXCEPTION = "profiler_error", "exception", "earlier_exception"

MAX_RANKS = 1_000_000
MAX_CAPTURED = 1000  # iterations
MAX_DEFINED = 100_000  # names, phases, groups or schedules in one record
MAX_FACTS = 1000
MAX_NESTING = 32  # of a fact
MAX_LINE_BYTES = 64 << 20

SPAN, FORWARD, BACKWARD, RECOMPUTE = "span", "forward", "backward", "recompute"
RING, STEP, COMPUTE, TRANSFER, WAIT = "ring", "step", "compute", "transfer", "wait"
PART = "part"
# A kind is written as its position here, so new kinds go at the end.
KINDS = (SPAN, FORWARD, BACKWARD, RECOMPUTE, RING, STEP, COMPUTE, TRANSFER, WAIT, PART)
SEND, RECV, COLLECTIVE = "send", "recv", "collective"

# The name of a wait that is for another stream, or for several transfers at once.
STREAM_WAIT = "stream"
# How a pass moves its data, if not round a `RING`.
ALL_GATHER, ALL_TO_ALL = "all_gather", "all_to_all"

# The bits of an iteration's flags.
WARMUP, GATED, UNFINISHED = 1, 2, 4
TOKENS_SEEN = 8  # its tokens were filled in, and not counted by the script
CAPTURED = 16  # some rank's capture disturbed it. A reader sets this, from the fact `captures`
RETRIED = 32  # the allocator had to empty its cache and try again
NEW_PASS = 64  # a loader began a pass over its data, as at the start of an epoch
FLOPS_ESTIMATED = 128  # they are the usual ones for its inputs' sizes, and right only in a sum of many
# In inference, the higher bits number the module that a call begins with.
CALL_KIND_SHIFT, MAX_CALL_KIND = 8, 127
UNTIMED = WARMUP | UNFINISHED | CAPTURED

TRAIN, EVAL, INFERENCE = "train", "eval", "inference"
OTHER_PHASES = "(other phases)"  # shared by all phases past the limit on their number

DATA, OPTIMIZER, CHECKPOINT, GC, GRAPH, OTHER = "data", "optimizer", "checkpoint", "gc", "graph", "other"
USUAL_PARTS = (DATA, FORWARD, BACKWARD, RECOMPUTE, OPTIMIZER, CHECKPOINT, GC, GRAPH)
GENERATION, NO_GRAD = "generation", "forward_no_grad"  # in training
PREFILL, DECODE, DENOISING = "prefill", "decode", "denoising"  # in inference
FORWARDS = (FORWARD, GENERATION, NO_GRAD, PREFILL, DECODE, DENOISING)  # the parts in which a model runs forward
# An `Iteration` holds these in this order, and the rest of its time is `OTHER`. A record's header lists its own.
PARTS = (*USUAL_PARTS, *FORWARDS[1:])
ALL_PARTS = (*PARTS, OTHER)
COUNTS = (  # the last fields of an `Iteration`
    *("tokens", "flops", "samples", "decoder_tokens", "real_tokens"),
    *("hardware_flops", "generated_tokens", "prompt_tokens", "steps"),
)
PAUSED = "paused"  # in place of a part: the time belongs to another iteration inside this one, or to rankprof

# What a sampled stack shows the host to be doing, besides `DATA` and `GC`. It is `PYTHON` if nothing more is known.
PYTHON, READ, COMPILATION, ALLOCATOR, LOCK, IO = "python", "read", "compilation", "allocator", "lock", "io"
PROFILER = "rankprof"
# A cause is written as its position here, so new causes go at the end.
IN_PLACE = "in place"  # a call such as `x.mul_(y)`, whose kernel no allocation shows. Reports count it as `PYTHON`
CAUSES = (PYTHON, READ, COMPILATION, DATA, GC, ALLOCATOR, LOCK, TRANSFER, PROFILER, IO, IN_PLACE)
LAUNCHING = "launching"  # a cause of idle time that no stack shows: torch-npu's launching thread is behind
MAX_FIRST_CALLS = 64  # that a record has for one group, and as many again of known calls in a new order
MAX_ROLLBACKS = 32  # a job that restores its optimizer so often does that for some other purpose
MAX_STACK_FRAMES = 48  # of a stack that is written as text. The outermost are dropped

FINISHED, STOPPED, CRASHED, OUT_OF_MEMORY = "finished", "stopped", "crashed", "out_of_memory"
SIGNAL_EXIT_CODES = (130, 143)  # by the shell's convention, a job's handler for SIGINT or SIGTERM exits with these
RUNNING, HUNG, INCOMPLETE = "running", "hung", "incomplete"
# The innermost frame of a rank that may be waiting for its peers.
WAITS_FOR_PEERS = re.compile(
    r"torch(_npu)?/(distributed/(?!checkpoint)|nn/parallel/|autograd/|(cuda|npu)/\w+\.py:\d+ in sync)"
)


def record_name(rank: int) -> str:
    return f"rank-{rank:05d}.jsonl"


def latest_link(root: Path) -> Path:
    named_after_us = Path(os.path.abspath(root)).name.startswith("rankprof")
    return root / (LATEST_LINK if named_after_us else PREFIXED_LATEST_LINK)


def pid_namespace() -> str | None:
    """Processes with the same one know each other by the same ids. Containers that share a hostname may not."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8] + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


class Header(NamedTuple):
    run_id: str
    rank: int
    world_size: int
    host: str
    pid: int
    device: str
    versions: dict[str, str]
    settings: dict[str, Any]
    wall_ns: int  # Unix time at which the record's own clock, which is monotonic, read zero
    script: str | None = None
    parts: tuple[str, ...] = PARTS  # in the order that the record's iteration lines have them
    counts: tuple[str, ...] = COUNTS


class Fact(NamedTuple):
    """Something that may be learnt late, such as the config label. The last value of a key wins."""

    key: str
    value: Any


class Iteration(NamedTuple):
    phase: str
    number: int  # from 0 within the phase, warm-up included
    at_ns: int
    host_ns: int
    device_ns: int | None
    flags: int = 0
    peak_bytes: int | None = None  # so far
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    parts_ns: tuple[int, ...] | None = None
    tokens: int | None = None
    flops: float | None = None
    samples: int | None = None
    decoder_tokens: int | None = None  # those of `tokens` that went to the decoder of an encoder-decoder model
    real_tokens: int | None = None  # those of the model's input tokens that are not padding
    hardware_flops: float | None = None  # with recomputation. It is known only where rankprof worked `flops` out
    generated_tokens: int | None = None
    prompt_tokens: int | None = None
    steps: int | None = None  # of generation, or of denoising


# An `Iteration` as a plain tuple, which the garbage collector stops following. A job makes very many.
Summary = tuple[Any, ...]


class MemorySnapshot(NamedTuple):
    """Memory at one moment. The facts `peak` and `out_of_memory` hold one each, as an object."""

    phase: str | None  # None outside iterations
    iteration: int | None
    part: str | None
    module: str | None
    allocated_bytes: int | None
    reserved_bytes: int | None
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    optimizer_bytes: int | None = None
    activation_bytes: int | None = None
    other_bytes: int | None = None
    device_used_bytes: int | None = None  # by every process and library
    device_total_bytes: int | None = None
    request_bytes: int | None = None  # that failed


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class StepPlan(NamedTuple):
    """One step of a ring schedule."""

    communication: tuple[tuple[str, int], ...]  # payload, count
    # These two are None if the blocks cannot be known.
    computation: Optional[tuple[tuple[int, int], ...]]  # query block, key-value block
    parts: Optional[tuple[tuple[tuple[str, ...], int], ...]]  # payloads sent together, blocks computed meanwhile


class Splits(NamedTuple):
    """An all-to-all with splits of its own, as in a mixture of experts. It counts along the first dimension."""

    sent: int
    received: int
    module: str | None  # the innermost whose forward was running


class Row(NamedTuple):
    """An interval. Starts count from the iteration's start, on the host's clock and on the device's."""

    kind: str
    name: str
    parent: int | None  # an earlier row of the same iteration
    stream: int | None
    host_start_ns: int
    host_ns: int | None  # None if it never ended
    device_start_ns: int | None
    device_ns: int | None
    # A wait's transfer. For a transfer, the first of the batch that it was issued in.
    transfer: int | None = None
    group: Group | None = None
    sequence: int | None = None  # counts the group's collectives, or this rank's sends to the peer or receives from it
    peer: int | None = None  # a global rank
    size_bytes: int | None = None  # a transfer's; or by how much a module's forward changed the allocated bytes
    payload: str | None = None
    schedule: tuple[StepPlan, ...] | None = None
    recomputed: bool = False
    method: str = RING
    lane: int | None = None  # a device runs the transfers of one lane one after another
    splits: Splits | None = None
    site: str | None = None  # of a collective: the innermost line outside torch, as `file:line in function`


CLOSED, ABANDONED = -1, -2


class SpanLog(NamedTuple):
    """One thread's spans on the CPU, as they came. A reader turns them into rows."""

    origin_ns: int  # the iteration's start
    items: list[Any]  # pairs: a name, `CLOSED` or `ABANDONED`; and the time


class Detail(NamedTuple):
    phase: str
    number: int
    rows: list[Row]
    dropped: int = 0  # intervals and ring passes that there was no room for
    stream: int | None = None  # the compute stream
    spans: SpanLog | None = None
    own_ns: int = 0  # the host's time in our hooks on transfers and waits

    @property
    def size(self) -> int:
        """In rows. A logged span counts as half of one, which is about what it takes on disk."""
        return len(self.rows) + (0 if self.spans is None else len(self.spans.items) // 8)


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class StackSample(NamedTuple):
    stack: tuple[Frame, ...]  # outermost first
    part: str
    cause: str
    ns: int  # the time that the sample stands for
    idle_ns: int | None  # how much of that the device had nothing queued. None on the CPU, or if it was not asked
    cpu_ns: int | None  # how much of that the training thread was running
    loader_idle_ns: int = 0  # how much of that the mean worker of its loader was seen to be idle
    # The earlier part in which the device was idle meanwhile, because torch-npu's launching thread was behind.
    starved_in: str | None = None


class Stacks(NamedTuple):
    """The training thread's samples in one iteration, in order."""

    phase: str
    number: int
    whole: bool  # otherwise sampling began only when the iteration was overdue
    samples: list[StackSample]
    host_ns: dict[str, int]  # the host's time in each part, which is exact where the samples are not


class Compilation(NamedTuple):
    """Dynamo compiled one function."""

    phase: str
    number: int
    ns: int
    function: str  # `file:line in function`
    stack: tuple[str, ...]  # of its caller
    reason: str | None  # the guard that failed. It is None the first time, and empty if torch does not say


class Call(NamedTuple):
    """A collective as one rank issued it. It has a size and a dtype only if all ranks must give the same."""

    name: str
    elements: int | None = None
    dtype: str | None = None
    site: str | None = None  # the innermost line outside torch, as `file:line in function`
    first: int = 0  # the place, among the group's collectives, of the first such call
    root: int | None = None  # of a broadcast or the like, as a rank of the group


REDUCTION = Call("all_reduce")  # one that DDP issues from C++, where its size and its line are not seen


class FirstCall(NamedTuple):
    """It is written before the call is issued, since gloo aborts a rank at once if the ranks' sizes differ."""

    group: Group
    call: Call


class Issued(NamedTuple):
    """How many collectives a rank has issued in a group, or sends to or receives from one peer."""

    group: Group
    kind: str
    peer: int | None
    total: int
    latest: tuple[str, ...] = ()  # the names of the last collectives, oldest first
    calls: tuple[Call | None, ...] = ()  # the same collectives, once the rank has stalled or failed


class Heartbeat(NamedTuple):
    """Where a rank is. One that fails leaves a last one, which says where the error came."""

    at_ns: int
    idle_ns: int  # since an iteration last ended or an operation was issued
    open: list[str]  # spans and modules, outermost first
    phase: str | None = None  # None outside iterations
    number: int | None = None
    part: str | None = None
    operations: tuple[Issued, ...] = ()
    stack: tuple[str, ...] = ()  # `file:line in function`, outermost first. It is written only when it changes
    batches: int | None = None  # that the training data has given: in this pass or, if that was longer, in the last
    data_ended: bool = False  # the latest fetch found no batch left, and `batches` is then of that pass
    device_idle: bool = False  # a sample in this stall found nothing queued. A device that waits for a peer is not idle


class Health(NamedTuple):
    """The host, and the device as NVML sees it."""

    at_ns: int
    host_cpu_percent: float | None = None
    host_memory_percent: float | None = None
    clock_mhz: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    throttled_by: tuple[str, ...] = ()


class HostMemory(NamedTuple):
    at_ns: int
    own_bytes: int  # resident in the rank's process
    workers_bytes: int  # private to its child processes, such as a DataLoader's workers


class Steal(NamedTuple):
    """A stretch in which the hypervisor kept some of a virtual machine's cores from running."""

    at_ns: int
    ns: int
    stolen_ns: int  # summed over the cores that lost much


class Collection(NamedTuple):
    """A long garbage collection that is no part of an iteration, as it began on another thread or inside a hook."""

    at_ns: int
    ns: int


class Save(NamedTuple):
    """A checkpoint, or one of its files. It may come outside any iteration."""

    at_ns: int
    ns: int
    blocks: bool  # it was on the training thread
    has_optimizer: bool = False  # it holds an optimizer's state, or is a framework's whole checkpoint


class Incident(NamedTuple):
    at_ns: int
    kind: str
    message: str


class End(NamedTuple):
    at_ns: int
    status: str
    peak_bytes: int | None


Line = Union[
    Header,
    Fact,
    Iteration,
    Summary,
    Detail,
    Stacks,
    Compilation,
    FirstCall,
    Heartbeat,
    Health,
    HostMemory,
    Steal,
    Collection,
    Save,
    Incident,
    End,
]


class Capture(NamedTuple):
    """The fact `captures` holds a list of these, as objects."""

    request: int  # 0 for the variable's
    phase: str
    first: int
    last: int
    tool: str | None = None  # None if none was started
    done: bool = False
    path: str | None = None  # inside the run's folder
    refusal: str | None = None


class Request(NamedTuple):
    """For a capture. Its file holds these as whole numbers, and then the extras as words."""

    id: int
    first: int
    iterations: int
    ranks: tuple[int, ...]  # none means all
    extras: tuple[str, ...] = ()  # among `CAPTURE_EXTRAS`

    def encode(self) -> bytes:
        return " ".join(map(str, (*self[:3], *self.ranks, *self.extras))).encode() + b"\n"


def parse_request(raw: bytes) -> Request | None:
    words, extras = raw.split(), list[str]()
    while words and len(extras) < len(CAPTURE_EXTRAS) and words[-1].decode(errors="replace") in CAPTURE_EXTRAS:
        extras.insert(0, words.pop().decode())
    if len(words) < 3 or not all(word.isdigit() and len(word) < 19 for word in words):
        return None
    number, first, iterations, *ranks = map(int, words)
    return Request(number, first, iterations, tuple(ranks), tuple(extras)) if 0 < iterations <= MAX_CAPTURED else None
