"""Pictures of memory, in words."""

from __future__ import annotations

from rankprof.analysis.memory import picture_of
from rankprof.analysis.record import Record
from rankprof.schema import OTHER, OUT_OF_MEMORY, MemorySnapshot


def size_text(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB"


def place(picture: MemorySnapshot) -> str:
    if picture.iteration is None:
        return "outside any iteration"
    part = "" if picture.part is None else ", between parts" if picture.part == OTHER else f", in {picture.part}"
    return f"in {picture.phase} iteration {picture.iteration}{part}{f' of {picture.module}' if picture.module else ''}"


def contents(picture: MemorySnapshot) -> str:
    shares = {
        "parameters": picture.parameter_bytes,
        "gradients": picture.gradient_bytes,
        "optimizer state": picture.optimizer_bytes,
        "activations": picture.activation_bytes,
        "other": picture.other_bytes,
    }
    held = ", ".join(f"{name} {size / 2**20:.1f}" for name, size in shares.items() if size is not None)
    wholes = {
        "allocated": picture.allocated_bytes if picture.reserved_bytes is not None else None,
        "reserved": picture.reserved_bytes,
        "used on the device": picture.device_used_bytes,
    }
    totals = ", ".join(f"{size / 2**20:.1f} {name}" for name, size in wholes.items() if size is not None)
    capacity = "" if picture.device_total_bytes is None else f" of {picture.device_total_bytes / 2**20:.1f}"
    return f"{held} MiB" + (f" ({totals}{capacity})" if totals else "")


def failed_request(picture: MemorySnapshot) -> str:
    asked = "" if picture.request_bytes is None else f", asking for {size_text(picture.request_bytes)}"
    return f"{place(picture)}{asked}: {contents(picture)}"


def running_out(record: Record) -> str | None:
    picture = picture_of(record, OUT_OF_MEMORY)
    if picture is None:
        return None
    went_on = record.end is not None and record.end.status != OUT_OF_MEMORY
    return f"ran out of memory{' and went on; last' if went_on else ''} {failed_request(picture)}"
