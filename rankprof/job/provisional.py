"""The exports that a job keeps in its run's folder until it has ended. Their checksums tell them from users' files."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from rankprof.files import replace
from rankprof.schema import DIGEST_FOLDER

_LIST = Path(DIGEST_FOLDER, "exported.json")


def _listed(folder: Path) -> dict[str, int]:
    try:
        checksums = msgspec.json.decode((folder / _LIST).read_bytes(), type=dict[str, int])
    except (OSError, msgspec.DecodeError):
        return {}
    return {
        name: each for name, each in checksums.items() if not Path(name).is_absolute() and ".." not in Path(name).parts
    }


def write(files: Mapping[Path, Iterable[bytes]], folder: Path) -> None:
    """Files of the last turn that have no value now, or have another name, are removed."""
    earlier, checksums = _listed(folder), dict.fromkeys(map(str, files), 0)

    def summed(name: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            checksums[name] = zlib.crc32(chunk, checksums[name])
            yield chunk

    listed = {name: checksum for name, checksum in earlier.items() if name in checksums}
    for name in earlier.keys() - checksums.keys():
        (folder / name).unlink(missing_ok=True)
    try:
        for relative, chunks in files.items():
            (folder / relative).parent.mkdir(exist_ok=True)
            replace(folder / relative, summed(str(relative), chunks))
            listed[str(relative)] = checksums[str(relative)]
    finally:
        replace(folder / _LIST, [msgspec.json.encode(listed)])


def remove(folder: Path) -> None:
    """Makes way for exports from the whole record. A file that has been changed since it was written stays."""
    for name, checksum in _listed(folder).items():
        with contextlib.suppress(OSError):
            if zlib.crc32((folder / name).read_bytes()) == checksum:
                (folder / name).unlink()
