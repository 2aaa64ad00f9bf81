"""Counts, lists, times and memory, as a sentence gives them."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rankprof.schema import CHECKPOINT, DATA, GC, NO_GRAD, OTHER, Frame, MemorySnapshot

_IN_A_LIBRARY = re.compile(r".*(?:-packages|/lib/python3\.\d+)/(.*)", re.DOTALL)
_MOST_LISTED = 8
_LEAST_SHOWN_BYTES = 2**20 / 20
_PART_NAMES = {
    OTHER: "code outside the model",
    DATA: "data loading",
    GC: "garbage collection",
    CHECKPOINT: "checkpoint saving",
    NO_GRAD: "forwards without gradients",
}


def sentence(clause: str) -> str:
    """The clause must not begin with a name of the user's, whose case would change."""
    return f"{clause[:1].upper()}{clause[1:]}{'.' * (not clause.endswith(('.', '?', '!')))}"


def joined(items: list[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def percent_text(share: float) -> str:
    """A share that is nearly none or nearly all keeps a decimal."""
    return f"{share:.{0 if 0.095 <= share < 0.995 else 1}%}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def up_to(is_upper_bound: bool) -> str:
    """It goes before a figure."""
    return "up to " * is_upper_bound


def listed(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-5, 8`."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{noun}{'' if len(ordered) == 1 else 's'} {listed(texts)}"


def ranks(numbers: Iterable[int]) -> str:
    return numbered("rank", numbers)


def subject(numbers: list[int], host: str | None, singular: str = "", plural: str = "") -> str:
    """Some ranks, or their host if it is given, with the verb that agrees."""
    who = ranks(numbers) if host is None else f"host {host} ({ranks(numbers)})"
    return f"{who} {singular if len(numbers) == 1 or host is not None else plural}".rstrip()


def part_name(part: str) -> str:
    return _PART_NAMES.get(part, part)


def line_text(frame: Frame) -> str:
    """A library's file goes by its path inside the package, and any other by its name, if that says what it is."""
    installed = _IN_A_LIBRARY.fullmatch(frame.file)
    name = "/".join(frame.file.split("/")[-2 if frame.file.endswith(("/__init__.py", "/__main__.py")) else -1 :])
    return f"{(installed[1] if installed else name)[-80:]}:{frame.line} in {frame.function[:60]}"


def site_text(location: Frame | None, inside: Frame | None) -> str:
    if location is None:
        return "code that has no Python frame"
    return line_text(location) + ("" if inside is None else f", inside {line_text(inside)}")


def time_text(ns: float) -> str:
    if ns >= 10e9:
        return f"{ns / 1e9:,.1f} s"
    return f"{ns / 1e6:,.{2 if ns < 10e6 else 1 if ns < 1e9 else 0}f} ms"


def duration_text(ns: float) -> str:
    """For the life of a job."""
    unit_ns, unit = (3600e9, "h") if ns >= 2 * 3600e9 else (60e9, "min") if ns >= 120e9 else (1e9, "s")
    return f"{ns / unit_ns:,.1f} {unit}"


def size_text(size_bytes: float) -> str:
    if 0 < size_bytes < 2**20 / 10:
        return f"{size_bytes / 2**10:.1f} KiB" if size_bytes >= 2**10 else counted(round(size_bytes), "byte")
    return f"{size_bytes / 2**20:.1f} MiB"


def moment(snapshot: MemorySnapshot) -> str:
    if snapshot.iteration is None:
        return "while no iteration was running"
    part = "" if snapshot.part is None else f", during {part_name(snapshot.part)}"
    module = f" of {snapshot.module}" if snapshot.module else ""
    return f"in {snapshot.phase} iteration {snapshot.iteration}{part}{module}"


def contents(snapshot: MemorySnapshot) -> str:
    """What the memory held, without sizes that round to zero. It is empty if nothing in it could be named."""
    named = {
        "parameters": snapshot.parameter_bytes,
        "gradients": snapshot.gradient_bytes,
        "optimizer state": snapshot.optimizer_bytes,
        "activations": snapshot.activation_bytes,
    }
    if all((size or 0) < _LEAST_SHOWN_BYTES for size in named.values()):
        return ""
    sizes = {**named, "other memory": snapshot.other_bytes}.items()
    return joined([f"{size_text(size)} of {name}" for name, size in sizes if size and size >= _LEAST_SHOWN_BYTES])


def memory_sentences(snapshot: MemorySnapshot, who: str = "It then") -> list[str]:
    """By default, they follow a sentence that names the rank and the moment."""
    said = [f"{who} held {held}."] if (held := contents(snapshot)) else []
    if snapshot.reserved_bytes is not None:
        allocated = "" if snapshot.allocated_bytes is None else f"allocated {size_text(snapshot.allocated_bytes)} and "
        said.append(f"PyTorch had {allocated}reserved {size_text(snapshot.reserved_bytes)}.")
    used, total = snapshot.device_used_bytes, snapshot.device_total_bytes
    if used is not None:
        said.append(f"The device had {size_text(used)}{f' of {size_text(total)}' if total else ''} in use.")
    elif total:
        said.append(f"The device has {size_text(total)}.")
    return said


def failed_request(snapshot: MemorySnapshot) -> str:
    """The rest of a sentence that begins "... ran out of memory", and the sentences that follow it."""
    asked = "" if snapshot.request_bytes is None else f", asking for {size_text(snapshot.request_bytes)}"
    return " ".join([f"{moment(snapshot)}{asked}.", *memory_sentences(snapshot)])


def speed_text(size_bytes: int | None, wire_ns: float) -> str:
    """A small transfer's time is all latency, and says nothing of the link's speed."""
    return f" ({size_bytes / wire_ns:.3g} GB/s)" if size_bytes and size_bytes >= 2**16 and wire_ns else ""
