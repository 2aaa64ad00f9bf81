"""The CPU time that rankprof adds to a job's training threads on an accelerator, beside its peers in the same run.

    PATH=$(scripts/environment frameworks-cuda):$PATH tests/devsim/run cuda python scripts/bench_host_time.py
    PATH=$(scripts/environment ascend):$PATH tests/devsim/run ascend python scripts/bench_host_time.py

On real devices, leave out the simulator. One copy of a job runs bare, and one under each tool. The copies take turns,
one iteration at a time, so the host's changes of speed fall on all alike. A tool's cost is the mean difference from
the bare copy over the second half of the run, with whatever detail the tool chose to take in it. The exit status is
1 if a target is missed. One more copy makes only the device calls that any such tool needs, as a lower bound.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from harness import JOBS, KIND, SIMULATED, environment, free_port, torchrun

import rankprof
from rankprof.analysis.readers.record import Record

RANKS = {"ddp": 2, "fsdp2": 2, "megatron": 4, "ring": 1 if KIND == "cuda" else 2, "host_bound": 1, "decode": 1}
PEERS = "traceml", "probing"
Result = tuple[str, float, float]  # what, the figure, and its limit


def start(stack: contextlib.ExitStack, command: list[object], folder: Path, **env: object) -> subprocess.Popen[bytes]:
    folder.mkdir(exist_ok=True)
    variables = {**os.environ, **{name: str(value) for name, value in env.items()}}
    log = stack.enter_context((folder / "log").open("ab"))
    process = subprocess.Popen(list(map(str, command)), cwd=folder, env=variables, stdout=log, stderr=log)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def start_copy(
    stack: contextlib.ExitStack, job: str, tool: str, folder: Path
) -> tuple[list[socket.socket], list[subprocess.Popen[bytes]]]:
    """Returns a connection to each rank, or none if the tool does not start here, and the ranks' processes."""
    env: dict[str, object] = {"OMP_NUM_THREADS": 1, "PYTHONPATH": JOBS, "_RANKPROF_RAISE": 1}
    env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), WORLD_SIZE=RANKS[job], TRACEML_PORT=free_port())
    if tool in PEERS:
        peers = environment("peers")
        env["PEERS_PATH"] = next(peers.parent.glob("lib/*/site-packages"))
    if tool == "traceml":
        serve: list[object] = [peers / "python", "-c", "from traceml_ai.launcher.cli import main; main()", "serve"]
        serve += "--aggregator-bind-host=127.0.0.1", f"--aggregator-port={env['TRACEML_PORT']}"
        start(stack, [*serve, "--logs-dir=logs", "--run-name=cost"], folder, LD_PRELOAD="", LD_LIBRARY_PATH="")
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = [sys.executable, JOBS / "host_time.py", job, tool, server.getsockname()[1]]
        ranks = [start(stack, command, folder, RANK=rank, LOCAL_RANK=rank, **env) for rank in range(RANKS[job])]
        connections: list[socket.socket] = []
        server.settimeout(1)
        while len(connections) < len(ranks) and all(each.poll() is None for each in ranks):
            with contextlib.suppress(socket.timeout):
                connections.append(server.accept()[0])
    return connections if len(connections) == len(ranks) else [], ranks


def iterate(connections: list[socket.socket]) -> float | None:
    """The mean over the ranks, in ms. None if the copy has failed."""
    try:
        for each in connections:
            each.sendall(b".")
        return 1e3 * statistics.mean(struct.unpack("d", each.recv(8))[0] for each in connections)
    except (OSError, struct.error, statistics.StatisticsError):
        return None


def times_ms(job: str, tools: list[str], iterations: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        copies = {tool: start_copy(stack, job, tool, Path(root, tool)) for tool in tools}
        times: dict[str, list[float | None]] = {tool: [] for tool in tools}
        for number in range(iterations):
            for tool in tools[number % len(tools) :] + tools[: number % len(tools)]:
                times[tool].append(None if None in times[tool][-1:] else iterate(copies[tool][0]))
        for tool, (connections, ranks) in copies.items():
            for each in connections:
                each.close()
            if None in times[tool] or any(each.wait(120) for each in ranks):
                log = Path(root, tool, "log").read_text(errors="replace").strip()
                assert tool in PEERS, log
                print(f"  {tool} does not work here: {log[-300:]!r}")
                del times[tool]
        run = rankprof.load(Path(root, "rankprof", "runs"))
        assert len(run.table("iterations")["rank"]) == iterations * RANKS[job], "iterations were not recorded"
        assert job != "ring" or run.table("ring_steps")["step"], "the ring was not found"
        if job == "decode":
            print(f"  decode: the record grows by {late_bytes_per_hour(run.records[0]) / 1e6:.1f} MB in an hour")
    return {tool: [ms or 0 for ms in own] for tool, own in times.items()}


def late_bytes_per_hour(record: Record) -> float:
    """Over the second half of its iterations, if they came one straight after another."""
    (table,) = record.phases.values()
    late, lines = table.take(slice(len(table) // 2, None)), record.path.read_bytes().splitlines(keepends=True)
    return float(sum(map(len, lines[late["line"][0] - 1 :])) / late["device_ns"].sum() * 3600e9)


def added_time(job: str, iterations: int, peers: list[str]) -> Iterator[Result]:
    times = times_ms(job, ["none", "rankprof", "device calls", *peers * (job != "host_bound")], iterations)
    bare, late = times.pop("none"), slice(iterations // 2, None)
    bare_ms, added_ms = statistics.mean(bare[late]), {}
    for tool, own in times.items():
        differences = [ms - without for ms, without in zip(own[late], bare[late])]
        added_ms[tool], error = statistics.mean(differences), statistics.stdev(differences) / len(differences) ** 0.5
        median = statistics.median(differences)
        print(
            f"  {job}, {bare_ms:.1f} ms bare: {tool} adds {added_ms[tool]:.2f} ± {error:.2f} ms (median {median:.2f})"
        )
    ours_ms, _ = added_ms.pop("rankprof"), added_ms.pop("device calls")
    if job == "host_bound":
        early = statistics.median(ms / without for ms, without in zip(times["rankprof"][:10], bare))
        yield "host-bound, the median of the first ten iterations over the bare job's", early, 1.1
        yield "host-bound, a long run over the bare job's", 1 + ours_ms / bare_ms, 1.03
        return
    yield f"{job}, per cent of a 300 ms iteration", ours_ms / 3, 0.3
    if added_ms and min(added_ms.values()) <= 0:
        yield f"{job}, ms beyond a peer whose cost is lost in the noise", ours_ms, 0
    elif added_ms:
        yield f"{job}, over the cheapest peer's", ours_ms / min(added_ms.values()), 1 / 3


def short_runs() -> Iterator[Result]:
    for job in ("busy_ddp", "host_bound"):
        with tempfile.TemporaryDirectory() as folder:
            facts = torchrun(1, "host_time.py", job, "short", folder=folder).facts[0]
        ratios = [reported / own for reported, own in zip(facts["reported_ms"], facts["own_ms"])]
        print(f"  {job}: standard error {100 * statistics.stdev(ratios) / len(ratios) ** 0.5:.2f}%")
        yield (
            f"{job}, a 10-iteration run's reported time is off by, per cent",
            abs(statistics.median(ratios) - 1) * 100,
            1,
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(RANKS)} and short")
    parser.add_argument("--iterations", type=int, default=600)
    parser.add_argument("--peers", nargs="*", default=list(PEERS))
    options, missed = parser.parse_args(), False
    print(f"device: {'simulated ' if SIMULATED else ''}{KIND}")
    for job in options.jobs or [*RANKS, "short"]:
        if job == "megatron" and importlib.util.find_spec("megatron") is None:
            print("megatron is not installed here")
            continue
        for what, figure, limit in (
            short_runs() if job == "short" else added_time(job, options.iterations, options.peers)
        ):
            missed |= figure > limit
            print(f"{what}: {figure:.3f} ({'MISSES' if figure > limit else 'within'} {limit:.3g})", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
