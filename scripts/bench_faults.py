"""Plants seeded faults in real torchrun jobs, and counts how often the report's first finding is the right one.

    $(scripts/environment cpu)/python scripts/bench_faults.py [--seed N] [cpu] [cuda] [ascend]

It takes about eight minutes for each device, and needs the machine to itself. Seeds up to 26 have been used. The
exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))

import campaign

DEVICES = ("cpu", "cuda", "ascend")
LEAST_RIGHT = 147 / 150
MOST_GAIN_ERROR = {False: 0.03, True: 0.1}  # by whether all ranks share the slowdown
# For each fault, the layouts that it is planted in.
FAULTS = {
    "forward": ("ddp", "ddp", "hybrid", "ring", "lone ring"),
    "backward": ("ddp",) * 4,
    "data": ("ddp",) * 4,
    "stage": ("pipeline",) * 3 + ("hybrid",),
    "uneven": ("ddp",) * 4,
    "causal": ("ring", "lone ring"),
    "gc": ("ddp",) * 3,
    "leak": ("ddp",) * 3,
    "link": ("ring", "ring", "lone ring"),
    "hang": ("ddp",),
    "kill": ("ddp",) * 2,
    "oom": ("ddp",) * 2,
}
HEALTHY = ("ddp", "pipeline", "hybrid", "ring", "lone ring", "zigzag") * 2

HEALTHY_LOOKALIKES = ("hidden_work", "closure")
MISHAPS = ("uneven_batches", "never_starts", "other_collective", "other_size", "workers_leak")  # on gloo
WITHOUT_GAIN = ("leak", "debugging_left_on", "keeps_tensors", "crowded_allocator", "loads_onto_device_0")
Case = dict[str, Any]


def draw(chance: random.Random) -> Iterator[Case]:
    for fault, layouts in FAULTS.items():
        for number, layout in enumerate(layouts):
            # The first of each kind is the smallest, and the rest are spread evenly on a log scale up to double.
            size = 0.11 if number == 0 else 0.11 * 9 ** chance.random()
            stages = 2 if fault == "stage" and layout == "hybrid" else campaign.RANKS
            since = chance.randint(2, 5) if fault == "gc" else chance.randint(4, 12) * (fault in campaign.FAILURES)
            case = {"fault": fault, "layout": layout, "rank": chance.randrange(stages), "size": size, "since": since}
            if fault == "uneven":
                case.update(size=2 * size, tokens=number % 2 == 0, iterations=24)
            yield {"name": f"{fault}-{number}", "seed": chance.randrange(10**9), **case}
    for number, layout in enumerate(HEALTHY):
        zigzag = {"layout": "ring", "fault": "causal", "cured": True} if layout == "zigzag" else {}
        yield {"name": f"healthy-{number}", "layout": layout, "iterations": chance.randint(8, 24), **zigzag}


def draw_shared(chance: random.Random, device: str) -> Iterator[Case]:
    """The sizes are spread evenly on a log scale, from two thirds of the job's own to half as much again."""
    for fault, (_, applies_on_cpu) in campaign.SLOWDOWNS.items():
        if applies_on_cpu or device != "cpu":
            size, rank = 1.5 ** chance.uniform(-1, 1), chance.randrange(campaign.SHARED_RANKS)
            yield {"name": fault, "fault": fault, "size": size, "rank": rank, "iterations": chance.choice((30, 40))}
    yield from ({"name": fault, "fault": fault, "iterations": chance.randint(20, 40)} for fault in HEALTHY_LOOKALIKES)


def launch(cases: list[Case], folder: Path, env: dict[str, str]) -> dict[str, float]:
    """Returns each case's iteration time, by the job's own clock."""
    done = subprocess.run(
        campaign.command(cases), cwd=folder, env={**os.environ, **env}, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    facts = [json.loads(line[6:]) for line in done.stdout.splitlines() if line.startswith("FACTS ")]
    return {name: ms for told in facts if told.pop("rank") == 0 for name, ms in told.items()}


def post_mortem(case: Case, folder: Path) -> Any:
    with campaign.running(campaign.command([case]), folder, {}) as job:
        if case["fault"] == "hang":
            return campaign.await_status(folder, "hung", job)
        job.wait(180)
    return campaign.report(folder)


def on_this_device(device: str, seed: int, folder: Path) -> Iterator[dict[str, Any]]:
    chance = random.Random(f"{seed} {device}")
    uneven, shared = list(draw(chance)), list(draw_shared(chance, device))
    mishaps = [
        {"name": each, "fault": each, "size": 1, "rank": chance.randrange(3)} for each in MISHAPS * (device == "cpu")
    ]
    cases = [*uneven, *shared, *mishaps]
    alone = [case for case in cases if case.get("fault") == "link" and device != "cpu"]
    failing = [case for case in cases if case.get("fault") in (*campaign.FAILURES, *MISHAPS)]
    slowed = [case for case in cases if "size" in case and case not in failing and case["fault"] not in WITHOUT_GAIN]
    times = {}
    for alike in (uneven, shared):
        together = []
        for case in alike:
            together += [case] * (case not in (*alone, *failing))
            # Its twin runs straight after it, since the host's speed drifts.
            together += [{**case, "name": f"{case['name']} cured", "cured": True}] * (case in slowed)
        times.update(launch(together, folder, {}))
    for case in alone:
        times.update(launch([case], folder, campaign.slow_link(case)))
    for case in cases:
        name = case["name"]
        report = post_mortem(case, folder / name) if case in failing else campaign.report(folder / name)
        result = {"device": device, "name": name, "healthy": "size" not in case, "shared": case in shared}
        if result["healthy"]:
            yield {**result, "right": not campaign.kinds_found(report)}
            continue
        found, expected = campaign.first_finding(report, case), campaign.expected(case)
        result["right"] = found == expected
        result["blames_innocent"] = bool(found and set(found.get("ranks", ())) - set(expected.get("ranks", ())))
        if case in slowed:
            result["real"] = times[name] / times[f"{name} cured"]
            result["predicted"] = report["findings"][0]["slowdown"] if result["right"] else None
        yield result


def run_on(device: str, seed: int, keep: Path) -> list[dict[str, Any]]:
    folder = subprocess.check_output([campaign.ROOT / "scripts/environment", device], text=True).strip()
    simulator = [] if device == "cpu" else [campaign.ROOT / "tests/devsim/run", device]
    arguments = [f"{folder}/python", __file__, "--here", "--seed", str(seed), "--keep", keep / device, device]
    env = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    results: list[dict[str, Any]] = json.loads(subprocess.check_output([*simulator, *arguments], env=env))
    for each in results:
        gain = f"  real {each['real']:.3f}, predicted {each['predicted'] or 0:.3f}" if "real" in each else ""
        print(f"{device:7}{each['name']:33}{'right' if each['right'] else 'WRONG'}{gain}", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", nargs="*", metavar="DEVICE", default=DEVICES)
    parser.add_argument("--seed", type=int, default=27)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here")
    parser.add_argument("--here", action="store_true", help="use this Python and its device, and print JSON")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if options.here:
            print(json.dumps(list(on_this_device(options.devices[0], options.seed, folder))))
            return 0
        results = [each for device in options.devices for each in run_on(device, options.seed, folder)]
    faulty, healthy = ([each for each in results if each["healthy"] == wanted] for wanted in (False, True))
    right, with_findings = sum(each["right"] for each in faulty), sum(not each["right"] for each in healthy)
    innocent = sum(each["blames_innocent"] for each in faulty)
    slowdowns = [each["real"] for each in faulty if "real" in each]
    print(f"first finding right in {right} of {len(faulty)} runs; {innocent} blame an innocent rank")
    print(f"slowdowns from {min(slowdowns):.2f} to {max(slowdowns):.2f}")
    print(f"{with_findings} of {len(healthy)} healthy runs have a finding")
    missed = right < LEAST_RIGHT * len(faulty) or innocent or with_findings
    for shared, limit in MOST_GAIN_ERROR.items():
        # The narrower limit is for a simulator's exact times.
        judged = (each for each in faulty if each["shared"] == shared and (shared or each["device"] != "cpu"))
        errors = [abs(each["predicted"] / each["real"] - 1) for each in judged if each.get("predicted")]
        within = sum(error <= limit for error in errors)
        what = "of all ranks" if shared else "of some ranks, on simulators"
        print(f"{what}: gain within {limit:.0%} in {within} of {len(errors)}; worst {max(errors, default=0):.1%}")
        missed |= within < len(errors)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
