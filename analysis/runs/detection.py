"""A job's parallel layout, from what its frameworks say and from the groups that it communicates in."""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

from rankprof.analysis.readers.record import Record
from rankprof.analysis.runs.layout import AXES, Layout
from rankprof.analysis.runs.traffic import ITERATIONS_LOOKED_AT, GroupUse, Traffic, traffic_from, traffic_in
from rankprof.schema import TRAIN, UNFINISHED

_LEAST_ACTIVATION_BYTES = 64  # less than this is a loss or a count


class Detected(NamedTuple):
    layout: Layout  # it has all its sizes or none
    doubt: str | None = None  # why the sizes are unknown, if something was seen
    whole_models: bool = False  # though the sizes are unknown, no rank works on another's tokens
    whole_samples: bool = False  # nor on another's samples
    splits_layers: bool = False  # though the sizes are unknown, some ranks look tensor-parallel


def _numbers(record: Record, key: str, least: int) -> dict[str, int]:
    found = (record.fact("layout", dict) or {}).get(key)
    pairs = found.items() if isinstance(found, dict) else ()
    return {axis: value for axis, value in pairs if axis in AXES and type(value) is int and value >= least}


def coordinates_of(record: Record) -> dict[str, int]:
    """The rank's place on the axes that a framework gave."""
    return _numbers(record, "coordinates", least=0)


def _data_parallel_size(sizes: dict[str, int], world_size: int) -> int | None:
    """Megatron and torchtitan fold the expert axis over the others, so it may leave no whole number."""
    replicas, left_over = divmod(world_size, math.prod(sizes.get(axis, 1) for axis in ("tp", "pp", "cp")))
    experts = sizes.get("ep", 1)
    if left_over or world_size // sizes.get("pp", 1) % experts:
        return None
    return replicas if replicas % experts else replicas // experts


def detect_layout(records: list[Record]) -> Detected:
    world_size, recomputes = records[0].header.world_size, _recomputes(records)
    if world_size == 1:
        return Detected(Layout(dp=1, tp=1, pp=1, cp=1, recomputes=recomputes))
    said = max((_numbers(record, "sizes", least=1) for record in records), key=len)
    traffic = {record.rank: each for record in records if (each := _traffic_of(record)) is not None}
    try:
        return Detected(Layout.of(_sizes(records, said, traffic), recomputes))
    except _Unknown as error:
        seen = said or any(any(each[:3]) for each in traffic.values())
        whole_models = bool(traffic) and all(map(_runs_whole_model, traffic.values()))
        whole_samples = whole_models and not any(each.attention_peers for each in traffic.values())
        splits = any(_splits_layers(use) for each in traffic.values() for use in each.groups)
        return Detected(
            Layout(recomputes=recomputes), str(error) if seen else None, whole_models, whole_samples, splits
        )


def _runs_whole_model(traffic: Traffic) -> bool:
    """Ranks that split a model have to communicate during its forward, or send to each other."""
    if traffic.peers_in_forward or traffic.peers_elsewhere:
        return False
    in_forward = (_splits_layers(use) or use.gathers_in_forward or use.swaps_in_forward for use in traffic.groups)
    return not traffic.groups or (traffic.trains and not any(in_forward))


def _recomputes(records: list[Record]) -> bool | None:
    answers = []
    for record in records:
        layout, model = (record.fact(key, dict) or {} for key in ("layout", "model"))
        certain = layout.get("recomputation_is_certain", not model.get("compile"))
        answers.append(True if layout.get("recomputation") else False if certain else None)
    return True if True in answers else None if None in answers else False


def _traffic_of(record: Record) -> Traffic | None:
    if (fact := record.fact("traffic", dict)) is not None:
        return traffic_from(fact)
    # Without the fact, the record's own rows say the same.
    phase = TRAIN if TRAIN in record.detailed else next(iter(record.detailed), None)
    for number in reversed(range(ITERATIONS_LOOKED_AT)) if phase is not None else ():
        for iteration, detail in record.details(phase, (number,)):
            if not detail.dropped and not iteration.flags & UNFINISHED:
                return traffic_in(detail.rows)
    return None


class _Unknown(Exception):
    """Its message says why the layout cannot be told."""


def _sizes(records: list[Record], said: dict[str, int], traffic: dict[int, Traffic]) -> dict[str, int]:
    world_size = records[0].header.world_size
    sizes = {axis: said.get(axis, 1) for axis in AXES if axis != "ep" or axis in said}
    split = sizes["tp"] * sizes["pp"] * sizes["cp"]
    if not traffic and split != world_size and not said.keys() >= set(sizes):
        raise _Unknown("no iteration's transfers were recorded")
    # A framework that knows nothing of a ring library says cp1.
    if "cp" not in said or sizes["cp"] * sizes["tp"] * sizes.get("ep", 1) == 1:
        sizes["cp"] = _common_size({rank: each.attention_peers for rank, each in traffic.items()}, world_size, "a ring")
    # These ranks share gradients. Their group may take in the expert and context-parallel ranks, or leave them out.
    replicas = max(said.get("dp", 1) * said.get("cp", 1), _largest_gradient_group(records, traffic))
    if "pp" not in said and world_size > replicas * sizes["tp"]:
        sizes["pp"] = _pipeline_size(traffic, world_size)
    if "tp" not in said:
        sizes["tp"] = _tensor_size(records, traffic, world_size / (replicas * sizes["pp"]), sizes["cp"], replicas > 1)
    if said.get("tp", 1) * sizes["cp"] * sizes.get("ep", 1) == 1:
        replicated = any((record.fact("layout", dict) or {}).get("replicated") for record in records)
        _check_explained(sizes, traffic, replicated)
    size = _data_parallel_size(sizes, world_size)
    if size is None or world_size // (sizes["tp"] * sizes["pp"] * sizes["cp"]) > replicas:
        raise _Unknown(f"what was detected does not account for {world_size} ranks")
    return {**sizes, "dp": size}


def _common_size(peers: dict[int, list[int]], world_size: int, what: str) -> int:
    """The size of the sets of ranks that are joined by having each other as peers."""
    if not any(peers.values()):
        return 1
    leaders: dict[int, int] = {}

    def leader(rank: int) -> int:
        while leaders.setdefault(rank, rank) != rank:
            leaders[rank] = leaders[leaders[rank]]
            rank = leaders[rank]
        return rank

    for rank, own in peers.items():
        for peer in own:
            leaders[leader(peer)] = leader(rank)
    sizes = set(collections.Counter(map(leader, list(leaders))).values())
    if len(peers) < world_size or len(sizes) != 1:
        raise _Unknown(f"the ranks that share {what} are not all recorded, or form sets of different sizes")
    return sizes.pop()


def _largest_gradient_group(records: list[Record], traffic: dict[int, Traffic]) -> int:
    """Gradients may be reduced at half their precision."""
    sizes = [1]
    for record in records:
        trainable_bytes = record.fact("trainable_bytes", int)
        for use in traffic[record.rank].groups if trainable_bytes and record.rank in traffic else ():
            shards_activations = use.gathers_in_forward or _splits_layers(use)
            reduced_bytes = use.reduced_after_backward_bytes + use.reduced_in_backward_bytes * (not shards_activations)
            sizes += [use.size] * (2 * reduced_bytes >= (trainable_bytes or 0))
    return max(sizes)


def _splits_layers(use: GroupUse) -> bool:
    """Tensor parallelism reduces activations in forward, and about as much in backward."""
    return use.reduced_in_forward_bytes >= max(_LEAST_ACTIVATION_BYTES, use.reduced_in_backward_bytes / 4)


def _tensor_size(records: list[Record], traffic: dict[int, Traffic], rest: float, cp: int, replicas_known: bool) -> int:
    """`rest` is what the other axes leave of the world.

    Replicas may reduce statistics in forward too, and need not reduce their gradients in every iteration. So where no
    group is known to hold the replicas, a group must reduce much, both ways, and nothing much afterwards.
    """
    sizes = [1]
    for record in records:
        much_bytes = (record.fact("trainable_bytes", int) or math.inf) / 32
        for use in traffic[record.rank].groups if record.rank in traffic else ():
            both_ways = min(use.reduced_in_forward_bytes, 4 * use.reduced_in_backward_bytes) >= much_bytes
            certain = replicas_known or (both_ways and use.reduced_after_backward_bytes < much_bytes)
            sizes += [use.size] * (use.size in (rest, rest / cp) and _splits_layers(use) and certain)
    return max(sizes)


def _pipeline_size(traffic: dict[int, Traffic], world_size: int) -> int:
    """Stages train, and send to each other between their models' calls. They form a chain, which has two ends."""
    peers = {rank: each.peers_elsewhere for rank, each in traffic.items()}
    if not peers or not all(each.trains and 0 < len(each.peers_elsewhere) <= 2 for each in traffic.values()):
        return 1
    size = _common_size(peers, world_size, "a pipeline")
    return size if sum(len(own) == 1 for own in peers.values()) * size == 2 * world_size else 1


def _check_explained(sizes: dict[str, int], traffic: dict[int, Traffic], replicated: bool) -> None:
    """What no axis explains may be a kind of context or expert parallelism that we do not know."""
    for each in traffic.values():
        if each.peers_in_forward or (each.peers_elsewhere and sizes["pp"] == 1):
            raise _Unknown("ranks send to each other outside any ring or pipeline that rankprof knows")
        if any(use.swaps_in_forward for use in each.groups):
            raise _Unknown("the model has an all-to-all, which may be for experts or for attention")
        if replicated and any(use.gathers_in_forward and use.size < sizes["dp"] for use in each.groups):
            raise _Unknown("the model gathers among some of its data-parallel ranks")
