"""The types of a record's lines, which msgspec checks as it decodes. `docs/record.md` describes them."""

import functools
from typing import Annotated, Any, Optional, Union

from msgspec import Meta, Raw, Struct, defstruct, json

from rankprof.schema import KINDS

Size = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Signed = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
Quantity = Annotated[float, Meta(ge=0, le=1 << 53)]  # a table holds these exactly
Count = Annotated[int, Meta(ge=0, le=1 << 53)]
Flops = Annotated[float, Meta(ge=0, le=1e30)]
Names = Annotated[tuple[str, ...], Meta(max_length=256)]
_MOST_KINDS = 128  # of rows, those of later versions included


class Version(Struct):
    format: str
    version: Any = None


class Header(Struct):
    """Its defaults are what format 1 has."""

    run_id: str
    rank: Size
    world_size: Size
    host: str
    pid: int
    device: str
    versions: dict[str, Any]
    settings: dict[str, Any]
    wall_ns: Signed
    script: Optional[str] = None
    parts: Names = ("data", "forward", "backward", "recompute", "optimizer", "checkpoint", "gc", "graph")
    counts: Names = ("tokens", "flops")


class AnyLine(Struct):
    type: str


class AnotherHeader(Struct, tag="header"):
    pass


class Define(Struct, tag="define"):
    of: str
    id: Union[Size, str]
    value: Raw


class Group(Struct):
    name: str
    ranks: tuple[Size, ...]


class StepPlan(Struct, array_like=True):
    communication: tuple[tuple[str, Size], ...]
    computation: Optional[tuple[tuple[int, int], ...]]
    parts: Optional[tuple[tuple[tuple[str, ...], Size], ...]]


class DetailPlace(Struct, tag="detail", gc=False):
    """Detail is far larger than the rest, so a first reading notes only where it is."""

    p: int
    i: Size


class StacksPlace(Struct, tag="stacks", gc=False):
    p: int
    i: Size
    whole: bool


class StackFrame(Struct, array_like=True, gc=False):
    parent: Optional[Size]
    function: int
    line: int


class StackSample(Struct, array_like=True, gc=False):
    frame: Optional[Size]
    part: int
    cause: Size
    us: Count
    idle_us: Optional[Count]
    cpu_us: Optional[Count]
    loader_idle_us: Count = 0
    starved_in: Optional[int] = None


class Stacks(StacksPlace, tag="stacks"):
    host: list[tuple[int, Count]]
    frames: list[StackFrame]
    samples: list[StackSample]


class Compilation(Struct, tag="compilation"):
    phase: str
    number: Count
    ns: Count
    function: str
    stack: tuple[str, ...]
    reason: Optional[str]


class Call(Struct, array_like=True):
    name: str
    elements: Optional[Size]
    dtype: Optional[str]
    site: Optional[str]
    first: Size
    root: Optional[Size] = None


class FirstCall(Struct, tag="first_call"):
    group: int
    call: Optional[int]


class HostMemory(Struct, tag="host_memory"):
    at_ns: Signed
    own_bytes: Count
    workers_bytes: Count


class Steal(Struct, tag="steal"):
    at_ns: Count
    ns: Count
    stolen_ns: Count


class Collection(Struct, tag="collection"):
    at_ns: Count
    ns: Count


class Save(Struct, tag="save"):
    at_ns: Count
    ns: Count
    blocks: bool
    has_optimizer: bool = False


class Issued(Struct, array_like=True):
    group: int
    kind: str
    peer: Optional[Size]
    total: Size
    latest: tuple[str, ...]
    calls: tuple[Optional[int], ...] = ()


class Heartbeat(Struct, tag="heartbeat"):
    at_ns: Signed
    idle_ns: Size
    open: list[str]
    phase: Optional[str] = None
    number: Optional[Size] = None
    part: Optional[str] = None
    operations: tuple[Issued, ...] = ()
    stack: tuple[str, ...] = ()
    batches: Optional[Size] = None
    data_ended: bool = False
    device_idle: bool = False


class Health(Struct, tag="health"):
    at_ns: Signed
    host_cpu_percent: Optional[float] = None
    host_memory_percent: Optional[float] = None
    clock_mhz: Optional[float] = None
    temperature_c: Optional[float] = None
    power_w: Optional[float] = None
    throttled_by: tuple[str, ...] = ()


class Incident(Struct, tag="incident"):
    at_ns: Signed
    kind: str
    message: str


class End(Struct, tag="end"):
    at_ns: Signed
    status: str
    peak_bytes: Optional[Size]


class Row(Struct, array_like=True, gc=False):
    """The first item of a row's list is its kind, which chooses among the subclasses."""

    name: int
    parent: Optional[Size]
    stream: Optional[int]
    host_start_ns: Signed
    host_ns: Optional[Size]
    device_start_ns: Optional[Signed]
    device_ns: Optional[Size]


class ForwardRow(Row, tag=KINDS.index("forward")):
    kept_bytes: Optional[Signed]


class RingRow(Row, tag=KINDS.index("ring")):
    schedule: Optional[int]
    recomputed: int
    method: int


class WaitRow(Row, tag=KINDS.index("wait")):
    transfer: Optional[Size]


class Splits(Struct, array_like=True, gc=False):
    sent: Count
    received: Count
    module: Optional[int]


class TransferRow(Row, tag=KINDS.index("transfer")):
    transfer: Optional[Size]
    group: Optional[int]
    sequence: Optional[Size]
    peer: Optional[Size]
    size_bytes: Optional[Size]
    payload: Optional[int]
    lane: Optional[Size] = None
    splits: Optional[Splits] = None
    site: Optional[int] = None


class Spans(Struct):
    names: list[int]
    origin: Signed
    at: list[Signed]


@functools.cache
def detail_decoder() -> tuple["json.Decoder[Any]", dict[type, str]]:
    """Also gives the kind of each class of row."""
    own = {each.__struct_config__.tag: each for each in (ForwardRow, RingRow, WaitRow, TransferRow)}
    rows: Any = tuple(own.get(kind) or defstruct("Row", [], bases=(Row,), tag=kind) for kind in range(_MOST_KINDS))
    listed: Any = list.__class_getitem__(Union[rows])
    fields: Any = ("rows", listed), ("dropped", Size), ("stream", Optional[int]), ("spans", Optional[Spans], None)
    fields += (("own_ns", Size, 0),)
    kinds = dict(zip(rows, (*KINDS, *["unknown"] * _MOST_KINDS)))
    return json.Decoder(defstruct("Detail", fields, bases=(DetailPlace,))), kinds


ITERATION_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("phase", "number"), Count),
    "flags": Annotated[int, Meta(ge=0, lt=1 << 15)],
    **dict.fromkeys(("at_us", "host_ns"), Quantity),
    **dict.fromkeys(("device_ns", "peak_bytes", "allocated_bytes", "reserved_bytes"), Optional[Quantity]),
}


class Parts(Struct, array_like=True, gc=False):
    def __float__(self) -> float:
        """In a table of an iteration's values, their place then holds zero, and NaN if they are unknown."""
        return 0.0


@functools.lru_cache(maxsize=16)
def line_decoder(parts: int, counts: tuple[str, ...]) -> tuple["json.Decoder[Any]", Any]:
    """For a record whose header lists so many parts, and those counts. Also gives the class of its iterations."""
    times: Any = defstruct("Parts", [(f"part{at}", Quantity, 0.0) for at in range(parts)], bases=(Parts,))
    fields: Any = [*ITERATION_FIELDS.items(), ("parts", Optional[times])]
    kinds = (Optional[Flops] if name.endswith("flops") else Optional[Quantity] for name in counts)
    fields += [(f"count{at}", kind, None) for at, kind in enumerate(kinds)]
    values = defstruct("Values", fields, array_like=True, gc=False)
    iteration: Any = defstruct("Iteration", [("v", values)], tag="iteration", gc=False)
    every: Any = Union[iteration, AnotherHeader, Define, DetailPlace, StacksPlace, Compilation, FirstCall]
    states: Any = Union[Heartbeat, Health, HostMemory, Steal, Collection, Save, Incident, End]
    return json.Decoder(Union[every, states]), iteration
