"""Joins the stages: reads runs, decides where each file goes, and writes them."""

from __future__ import annotations

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rankprof.analysis.kernel_report import RankTables
from rankprof.analysis.report import Report
from rankprof.exporters.files import kernel_csv, peak_memory, ring_profile, step_time, timings
from rankprof.files import set_aside, staged

# Formats with rows from every run, and formats with files for each run.
TABLES = (peak_memory, step_time)
PER_RUN = (timings.render, ring_profile.render)


class Files(NamedTuple):
    files: dict[Path, Iterable[str]]  # each file's text, whole or in pieces
    notes: list[str]


def lay_out(runs: list[Report]) -> Files:
    """Runs join one table unless they share a label. A run whose files would collide with another's gets a folder."""
    own: list[dict[str, Iterable[str]]] = [
        {name: text for render in PER_RUN for name, text in render(each).items()} for each in runs
    ]
    labels = collections.Counter(each.config for each in runs)
    joined = [each for each in runs if labels[each.config] == 1]
    names = collections.Counter(name for each, files in zip(runs, own) if labels[each.config] == 1 for name in files)
    layout = Files({Path(name): text for name, text in _tables(joined).items()}, [])
    for each, files, subfolder in zip(runs, own, _subfolders(runs)):
        folder, config = Path(subfolder), each.config
        if labels[config] > 1:
            files.update(_tables([each]))
            layout.notes.append(f"run {each.id} shares the label {config} with another, so it is in {folder}/")
        elif any(names[name] > 1 for name in files):
            layout.notes.append(f"{config} has file names in common with another run, so those are in {folder}/")
        else:
            folder = Path()
        layout.files.update({folder / name: text for name, text in files.items()})
    return layout


def lay_out_kernels(configs: Mapping[str, Sequence[RankTables]], with_peaks: bool) -> dict[Path, Iterable[str]]:
    """As in LM-SimBench: the joined tables at the top, and each rank's own in `CONFIG/rank_N/`."""
    joined = kernel_csv.joined(configs)
    files: dict[Path, Iterable[str]] = {
        Path(name): joined[name] for name in joined if with_peaks or name != peak_memory.NAME
    }
    taken = collections.Counter[str]()
    for config, ranks in configs.items():
        folder = _file_name(config)
        taken[folder.casefold()] += 1
        folder += f".{taken[folder.casefold()]}" * (taken[folder.casefold()] > 1)
        for rank in ranks:
            files.update(
                {Path(folder, f"rank_{rank.rank}", name): text for name, text in kernel_csv.of_rank(rank).items()}
            )
    return files


def _tables(runs: list[Report]) -> dict[str, str]:
    return {table.NAME: text for table in TABLES if (text := table.render(runs)) is not None}


def _subfolders(runs: list[Report]) -> list[str]:
    """The label, with as little added as tells the runs apart, even where a file system ignores case."""
    names = [_file_name(each.config) for each in runs]
    for suffixes in (
        [_file_name(str(each.meta["dtype"])) if "dtype" in each.meta else "" for each in runs],
        [_file_name(each.id) for each in runs],
        [str(number + 1) for number in range(len(runs))],
    ):
        counts = collections.Counter(name.casefold() for name in names)
        names = [
            f"{name}-{suffix}" if suffix and counts[name.casefold()] > 1 else name
            for name, suffix in zip(names, suffixes)
        ]
    return names


def _file_name(text: str) -> str:
    """Has no dot, so it is neither `..` nor the name of one of our files."""
    return re.sub(r"[^\w-]+", "_", text).strip("_-").encode()[:64].decode(errors="ignore") or "run"


def write(files: Mapping[Path, Iterable[str] | bytes], folder: Path) -> list[str]:
    """Each file appears whole, by rename. One that is already there, and differs, is kept under another name."""
    kept = []
    for relative, text in files.items():
        path, content = folder / relative, text if isinstance(text, bytes) else "".join(text).encode()
        if path.is_file() and path.read_bytes() == content:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with staged(path, [content]):
            if os.path.lexists(path):
                kept.append(set_aside(path))
    return kept
