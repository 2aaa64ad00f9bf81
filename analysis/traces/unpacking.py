"""Reads a file in pieces, gzipped or not, and refuses one that unpacks to too much."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

from rankprof.analysis.traces.model import TraceError

MOST_UNPACKED_BYTES = 32 << 30
MOST_TIMES_PACKED = 200  # real traces unpack to 10 or 20 times their size
_ALWAYS_ALLOWED_BYTES = 16 << 20
_PIECE_BYTES = 1 << 20
_GZIP = b"\x1f\x8b"


def pieces(path: Path, piece_bytes: int = _PIECE_BYTES) -> Iterator[bytes]:
    """A gzip file that is cut short just ends, as a plain one would."""
    with path.open("rb") as raw:
        if raw.peek(2)[:2] != _GZIP:
            yield from iter(lambda: raw.read(piece_bytes), b"")
            return
        file, total, held = gzip.GzipFile(fileobj=raw), 0, bytearray()
        try:
            with contextlib.suppress(EOFError):
                while more := file.read1(piece_bytes):  # `read` would lose what it had unpacked before the cut
                    total += len(more)
                    if total > min(MOST_UNPACKED_BYTES, max(_ALWAYS_ALLOWED_BYTES, MOST_TIMES_PACKED * raw.tell())):
                        limit = f"{MOST_TIMES_PACKED} times its size, or {MOST_UNPACKED_BYTES >> 30} GiB"
                        raise TraceError(f"{path} unpacks past the limit of {limit}; if it is a real trace, gunzip it")
                    held += more
                    if len(held) >= piece_bytes:
                        yield bytes(held)
                        held.clear()
        except (zlib.error, gzip.BadGzipFile) as error:
            raise TraceError(f"{path} is a damaged gzip file: {error}") from None
        yield bytes(held)


def start_of(path: Path, size_bytes: int) -> bytes:
    return next(pieces(path, size_bytes), b"")


def check_packing(path: Path) -> None:
    """Unpacks just enough of a file to refuse one that is packed past the limit."""
    for _ in itertools.islice(pieces(path), _ALWAYS_ALLOWED_BYTES // _PIECE_BYTES + 1):
        pass


def whole(path: Path, most_bytes: int) -> bytes:
    content = bytearray()
    for piece in pieces(path):
        content += piece
        if len(content) > most_bytes:
            raise TraceError(f"{path} is larger than the limit of {most_bytes >> 20} MiB for such a file")
    return bytes(content)
