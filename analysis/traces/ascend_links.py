"""Ascend's account of each collective and of the links that it used, as rows of LM-SimBench's `comm_time.csv`."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Optional, Union

import msgspec

from rankprof.analysis.kernel_report import Row

Number = Union[int, float]
_LINKS = ("HCCS", "RDMA", "PCIE", "SDMA", "SIO")
_TIMES = {
    "start_timestamp_us": "Start Timestamp(us)",
    "elapsed_time_ms": "Elapse Time(ms)",
    "transit_time_ms": "Transit Time(ms)",
    "wait_time_ms": "Wait Time(ms)",
    "synchronization_time_ms": "Synchronization Time(ms)",
    "idle_time_ms": "Idle Time(ms)",
    "wait_time_ratio": "Wait Time Ratio",
    "synchronization_time_ratio": "Synchronization Time Ratio",
}


class Link(msgspec.Struct):
    """A kind of link in one collective, or a pair of ranks."""

    size_mb: Number = msgspec.field(name="Transit Size(MB)", default=0)
    time_ms: Number = msgspec.field(name="Transit Time(ms)", default=0)
    gb_per_s: Number = msgspec.field(name="Bandwidth(GB/s)", default=0)
    large_share: Number = msgspec.field(name="Large Packet Ratio", default=0)
    packets: dict[str, tuple[Number, Number]] = msgspec.field(name="Size Distribution", default_factory=dict)
    transport: Optional[str] = msgspec.field(name="Transport Type", default=None)
    op_name: Optional[str] = msgspec.field(name="Op Name", default=None)


class _Entry(msgspec.Struct):
    times: dict[str, Union[Number, str]] = msgspec.field(name="Communication Time Info", default_factory=dict)
    links: dict[str, Link] = msgspec.field(name="Communication Bandwidth Info", default_factory=dict)


class Account(NamedTuple):
    scope: str
    name: str
    group: str
    times: Row
    links: dict[str, Link]
    pairs: list[tuple[str, Link]] | None


def read_accounts(path: Path, matrix_path: Path) -> Iterator[Account]:
    pairs = collections.defaultdict(list)
    if matrix_path.is_file():
        matrix = msgspec.json.decode(matrix_path.read_bytes(), type=dict[str, dict[str, dict[str, dict[str, Link]]]])
        for step, scopes in matrix.items():
            for entries in scopes.values():
                for pair, link in (item for key in entries if "-total@" not in key for item in entries[key].items()):
                    pairs[step, link.op_name].append((pair, link))
    for step, own in msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, dict[str, _Entry]]]).items():
        for scope in ("collective", "p2p"):
            for key, entry in own.get(scope, {}).items():
                name, _, group = key.partition("@")
                times: Row = {column: entry.times.get(title) for column, title in _TIMES.items()}
                yield Account(scope, name, group, times, entry.links, pairs[step, name] if pairs else None)


def rows_of(account: Account) -> list[Row]:
    """One for each kind of link that carried data, or one with no link."""
    if account.name.startswith("Total"):
        return []
    kind = account.name.removeprefix("hcom_").partition("__")[0]
    shared: Row = {"comm_scope": account.scope, "comm_type": kind, "comm_group": account.group, "op_name": account.name}
    shared.update(account.times)
    if account.pairs is not None:
        shared.update(
            matrix_pair_count=len(account.pairs),
            matrix_transport_types=";".join(sorted({link.transport for _, link in account.pairs if link.transport})),
            matrix_rank_pairs=";".join(sorted({pair for pair, _ in account.pairs})),
            matrix_transit_size_mb=sum(link.size_mb for _, link in account.pairs),
            matrix_transit_time_ms=sum(link.time_ms for _, link in account.pairs),
        )
    present = ((name, account.links.get(name, Link())) for name in _LINKS)
    used = [(name, link) for name, link in present if link.size_mb or link.time_ms or link.packets]
    return [{**shared, **_columns(name, link)} for name, link in used or [("", Link())]]


def _columns(name: str, link: Link) -> Row:
    return {
        "link_type": name,
        "link_transit_size_mb": link.size_mb,
        "link_transit_time_ms": link.time_ms,
        "link_bandwidth_gbps": link.gb_per_s,
        "large_packet_ratio": link.large_share,
        "size_distribution": ";".join(f"{size}:{count}:{ms}" for size, (count, ms) in link.packets.items()),
        "packet_count": sum(int(count) for count, _ in link.packets.values()),
        "packet_time_ms": sum(ms for _, ms in link.packets.values()),
    }
