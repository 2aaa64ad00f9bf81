"""The published files' numbers, through the real writer and `rankprof export`, give those files back."""

import ast
import csv
import json
import re
import struct
from pathlib import Path

import pytest
from records import SHARED, export, iterations, needs_shared, ring_iteration, ring_schedule, write_rank

from rankprof.schema import GATED, WARMUP

pytestmark = needs_shared
FORMATS = SHARED / "formats"


def test_peak_memory_comes_out_byte_for_byte():
    published = (FORMATS / "peak_memory.csv").read_bytes()
    rows = list(csv.reader(published.decode().splitlines()))[1:]
    folders = {}
    for config, rank, megabytes in reversed(rows):
        peak = float(megabytes) * 2**20
        assert peak.is_integer()
        path = write_rank("runs", rank=int(rank), world_size=8, run_id=config, config=config, peak=int(peak))
        folders[path.parent] = None
    assert export(*folders, "-o", "out") == 0
    assert Path("out/peak_memory.csv").read_bytes() == published


def write_timings(published):
    lines = published.read_text().splitlines()
    meta = dict(pair.split("=") for pair in lines[0][2:].split())
    meta = {key: value if key == "dtype" else ast.literal_eval(value) for key, value in meta.items()}
    world_size = meta.pop("world_size")
    slowest = [struct.unpack("f", struct.pack("f", float(line.split()[1])))[0] for line in lines if "iter_" in line]
    for rank in range(world_size):
        # A different rank is the slowest in each iteration.
        times = [ms if number % world_size == rank else ms - 1 - rank for number, ms in enumerate(slowest)]
        record = iterations([99999] * 10, "decode", WARMUP) + iterations(times, "decode", GATED, first=10)
        run_id = f"{meta['dtype']}-{world_size}"
        path = write_rank("runs", record, rank=rank, world_size=world_size, run_id=run_id, meta=meta)
    return path.parent


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_timings_come_out_byte_for_byte(dtype):
    published = sorted((FORMATS / dtype).iterdir())
    assert len(published) == 3
    assert export(*map(write_timings, published), "-o", "out") == 0
    for path in published:
        assert Path("out", path.name).read_bytes() == path.read_bytes()


def test_the_ring_fragment_appears_as_one_unbroken_run():
    fragment = (FORMATS / "ring_attention_profile.fragment.txt").read_text().splitlines()
    found = (re.fullmatch(r'"rank_9_bwd_(\w+)_time_step_(\d+)\(second\)": ([\d.]+),', line) for line in fragment)
    ms = {(match[1], int(match[2])): float(match[3]) * 1e3 for match in found if match}
    backward = [(5, 5, ms["wait", step], ms.get(("total", step), 250)) for step in range(39)]
    passes = [("fwd", ring_schedule(16), [(1, 2, 0, 2)] * 16), ("bwd", ring_schedule(39), backward)]
    for rank in (0, 9, 10, 63):
        path = write_rank("runs", ring_iteration(0, passes) + ring_iteration(1, passes), rank=rank, world_size=64)
    assert export(path.parent, "-o", "out") == 0
    lines = [line.lstrip() for line in Path("out/ring_attention_profile.txt").read_text().splitlines()]
    start = lines.index(fragment[0])
    assert lines[start : start + len(fragment)] == fragment
    as_json = Path("out/ring_attention_profile.json").read_text()
    assert '"rank_9_bwd_wait_time_step_038(second)": 0.00000,' in as_json
    assert list(json.loads(as_json)) == [line.split('"')[1] for line in lines if line.startswith('"')]
