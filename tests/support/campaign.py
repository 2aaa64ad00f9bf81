"""Runs the cases of `jobs/faults.py`, `slowdowns.py` and `mishaps.py`, and says whether a report names the fault."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from rankprof.local_job import torchrun

ROOT = Path(__file__).resolve().parents[2]
RANKS = 4
FAILURES = {"hang": "hang", "kill": "crash", "oom": "out_of_memory"}
SHARED_RANKS = 2  # in `slowdowns.py`, whose hosts spin
# For each fault of `slowdowns.py`: the kind of finding, and whether it applies on the CPU.
SLOWDOWNS = {
    "host_bound": ("host_bound", False),
    "slow_backward_hook": ("host_bound", False),
    "waits_for_lock": ("host_bound", True),
    "reads_back": ("device_sync", False),
    "tests_a_tensor": ("device_sync", False),
    "times_its_layers": ("device_sync", False),
    "waits_unevenly": ("host_bound", True),
    "one_host_falls_behind": ("host_bound", False),
    "one_loader_falls_behind": ("data_loading", False),
    "one_of_two_busy_hosts_is_slower": ("slow_rank", False),
    "busy_hosts_between_reductions": ("host_bound", False),
    "transfers_hide_the_hosts": ("exposed_communication", False),
    "slow_device_hides_the_hosts": ("slow_rank", False),
    "slow_device_hides_hosts_that_never_wait": ("slow_rank", False),
    "slow_device_under_quick_hosts": ("slow_rank", False),
    "recompiles": ("recompilation", True),
    "no_sync_missing": ("extra_communication", True),
    "scatters_each_microbatch": ("extra_communication", False),
    "epoch_start": ("data_loading", True),
    "own_loader": ("data_loading", True),
    "own_prefetcher": ("data_loading", True),
    "own_generator": ("data_loading", True),
    "drift": ("drift", True),
    "turns_slow": ("drift", True),
    "hot_expert": ("expert_imbalance", True),
    "tidies_up": ("spike", True),
    "rare_pause": ("spike", True),
    "slow_logger": ("slow_rank", True),
    "few_microbatches": ("pipeline_bubble", True),
    "few_microbatches_and_a_reduction": ("pipeline_bubble", False),
    "rollout": ("uneven_generation", True),
    "debugging_left_on": ("debug_mode", True),
    "keeps_tensors": ("memory_growth", False),
    "crowded_allocator": ("allocator_retries", False),
    "loads_onto_device_0": ("stray_memory", False),
}
MISHAPS = {
    "uneven_batches": {"kind": "hang", "cause": "out_of_data"},
    "own_batches_end": {"kind": "hang", "cause": "left_loop"},
    "uneven_batches_in_one_group": {"kind": "hang", "cause": "out_of_data"},
    "gathers_alone_at_the_end": {"kind": "hang", "cause": "lone_call"},
    "never_starts": {"kind": "hang", "cause": "late_start"},
    "never_reduces": {"kind": "hang", "cause": "late_start"},
    "other_collective": {"kind": "collective_mismatch"},
    "other_size": {"kind": "collective_mismatch"},
    "other_root": {"kind": "collective_mismatch"},
    "other_dtype": {"kind": "collective_mismatch"},
    "logs_alone": {"kind": "collective_mismatch"},
    "skips_a_batch": {"kind": "collective_mismatch"},
    "gathers_more": {"kind": "collective_mismatch"},
    "peers_exit": {"kind": "hang"},
    "peers_raise_anew": {"kind": "hang"},
    "sets_no_key": {"kind": "hang"},
    "fails_before_its_barrier": {"kind": "collective_mismatch"},
    "cannot_save": {"kind": "crash"},
    "workers_leak": {"kind": "crash", "cause": "host_memory"},
}


def command(cases):
    """The cases must all be of one job."""
    fault = cases[0].get("fault")
    if fault in MISHAPS:
        return [*torchrun(cases[0].get("ranks", 3)), str(ROOT / "tests/jobs/mishaps.py"), fault, str(cases[0]["rank"])]
    job, ranks = ("slowdowns.py", SHARED_RANKS) if fault in SLOWDOWNS else ("faults.py", RANKS)
    return [*torchrun(ranks), str(ROOT / "tests/jobs" / job), json.dumps(cases)]


def culprit(fault):
    """The file and the line that is marked in a fault's function, if any."""
    for path in (ROOT / "tests/jobs/slowdowns.py", ROOT / "tests/jobs/mishaps.py"):
        before, found, after = path.read_text().partition(f"\ndef {fault}(")
        body, marked, _ = after.partition("\n\n\n")[0].partition("# culprit")
        if found and marked:
            return str(path), f"{before}{found}{body}".count("\n") + 1
    return None


def _receiver(case):
    return (case.get("rank", 0) + case.get("direction", 1)) % RANKS


def slow_link(case):
    """The variables that slow a simulator's link."""
    speed = 4 / (8 * (1 + 1.5 * case["size"]))
    ends = {"DEVSIM_SLOW_FROM": case["rank"], "DEVSIM_SLOW_TO": _receiver(case)}
    return {name: str(value) for name, value in {**ends, "DEVSIM_SLOW_GB_PER_S": speed}.items()}


def expected(case):
    """What the first finding must hold."""
    fault, rank = case["fault"], case.get("rank", 0)
    if fault in MISHAPS:
        return {**MISHAPS[fault], "ranks": [rank], **({"line": culprit(fault)} if culprit(fault) else {})}
    if fault in SLOWDOWNS:
        named = {each: [rank] for each, (kind, _) in SLOWDOWNS.items() if kind in ("slow_rank", "expert_imbalance")}
        named["loads_onto_device_0"] = list(range(1, SHARED_RANKS))
        line = {"line": culprit(fault)} if culprit(fault) else {}
        return {"kind": SLOWDOWNS[fault][0], "ranks": named.get(fault, []), **line}
    if fault == "stage":
        return {"kind": "slow_stage", "stage": rank}
    kind, ranks = {
        **{part: ("slow_rank", [rank]) for part in ("forward", "backward", "host")},
        **{failure: (kind, [rank]) for failure, kind in FAILURES.items()},
        "data": ("data_loading", [rank]),
        "uneven": ("uneven_work", []),
        "link": ("slow_link", [rank, _receiver(case)]),
        "causal": ("ring_imbalance", []),
        "gc": ("spike", []),
        "leak": ("memory_growth", [rank]),
    }[fault]
    return {"kind": kind, "ranks": ranks, **({"cause": "gc"} if fault == "gc" else {})}


def first_finding(report, case):
    """As much of it as `expected` gives."""
    if not report["findings"]:
        return None
    finding = report["findings"][0]
    is_everyone = finding["ranks"] == list(range(report["world_size"])) and case["fault"] in SLOWDOWNS
    line = "location" in finding and (finding["location"]["file"], finding["location"]["line"])
    found = {**finding, "line": line, "ranks": [] if is_everyone else finding["ranks"]}
    return {key: found.get(key) for key in expected(case)}


def kinds_found(report):
    """A healthy run has none."""
    return [finding["kind"] for finding in report["findings"]]


def report(folder):
    from json_schemas import parsed

    from rankprof.analysis.diagnosis import report_of
    from rankprof.analysis.runs.folders import find_runs
    from rankprof.exporters.files.report_json import report_object

    runs = find_runs([folder]).runs
    return parsed("report", json.dumps(report_object(report_of(runs[0])))) if runs else None


def await_status(folder, status, process, timeout_s=180):
    deadline = time.monotonic() + timeout_s
    while (latest := report(folder)) is None or latest["status"] != status:
        assert time.monotonic() < deadline and process.poll() is None, latest
        time.sleep(0.5)
    return latest


def rank_ids(folder):
    """The process ids of a job that we started."""
    headers = (
        json.loads(path.read_text().partition("\n")[0])
        for path in sorted(Path(folder, "rankprof-latest").glob("*.jsonl"))
    )
    return [header["pid"] for header in headers]


@contextlib.contextmanager
def running(arguments, folder, env, cwd=None):
    """A job that is ended on the way out, a stopped rank too. Its runs are in `folder`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    variables = {**os.environ, "RANKPROF": "1", "RANKPROF_DIR": str(folder), **env}
    with Path(folder, "log").open("w") as log:
        process = subprocess.Popen(arguments, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield process
    finally:
        if process.poll() is None:
            ids = rank_ids(folder)
            process.terminate()
            for pid in ids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
        process.wait(60)
