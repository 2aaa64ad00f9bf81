"""Which rank this is, and of which run. Ranks agree on the run's id without waiting for each other."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import itertools
import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankprof.hooks.core.upstream import STORE, has

# The first pair that is set gives the rank and the world size. Slurm sets its own for a batch script too, where
# the script is not one of the tasks; the step's task count exists only under `srun`.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")

_runs_so_far: collections.Counter[str | None] = collections.Counter()


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    store: Any  # the job's, if it has one


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def group_timeouts_s(device: torch.device) -> dict[str, float]:
    """By the group's name: how long a rank may wait in an operation before its backend gives up."""
    timeouts_s = {}
    for group, name in list(dist.distributed_c10d._world.pg_names.items()):
        with contextlib.suppress(RuntimeError, AttributeError):  # it has no backend for the device, or no such option
            timeouts_s[str(name)] = group._get_backend(device).options._timeout.total_seconds()
    return timeouts_s


def find_rank_info() -> RankInfo:
    if distributed():
        store = dist.distributed_c10d._get_default_store() if has(STORE) else None
        return RankInfo(dist.get_rank(), dist.get_world_size(), store)
    for rank_variable, size_variable in _RANK_VARIABLES:
        with contextlib.suppress(KeyError, ValueError):
            rank, world_size = int(os.environ[rank_variable]), int(os.environ[size_variable])
            if 0 <= rank < world_size and not (rank_variable == "SLURM_PROCID" and rank == 0 and _typed_under_srun()):
                return RankInfo(rank, world_size, None)
    return RankInfo(0, 1, None)


def trains_under_the_variable(announce: bool) -> bool:
    """Whether any rank of this launch has announced that it does. It waits for no other rank."""
    rank_info = find_rank_info()
    if rank_info.store is None or rank_info.world_size == 1:
        return False
    with contextlib.suppress(RuntimeError):
        return bool(
            rank_info.store.add(f"rankprof/trains/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", int(announce))
        )
    return False


def _typed_under_srun() -> bool:
    """`srun --pty bash` makes a shell its first task. That shell gives each command its own process group."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        if os.getpgid(int(os.environ["SLURM_TASK_PID"])) == os.getpgrp():
            return False
    return "SLURM_PTY_PORT" in os.environ


def agree_on_run_id(rank_info: RankInfo, config: str | None, sequel: int, actor: str | None = None) -> str:
    """Every rank's first profile with a given label is one run, their second is the next, and so on.

    `sequel` counts the runs within a profile, so that a rank which misses one still agrees on later profiles.
    Ray's actors share a launcher, so without a store only those of one `actor` class make one run.
    """
    _runs_so_far[config] += not sequel
    which = _digest(config, _runs_so_far[config], sequel, rank_info.world_size)
    # The job's own random state is left alone.
    proposal = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    if rank_info.world_size == 1:
        return proposal
    if rank_info.store is not None:
        with contextlib.suppress(RuntimeError):  # the rank that held the store has exited
            return _through_store(rank_info, f"rankprof/{which}", proposal)
    return _derived(rank_info, which + (actor or ""))


def _through_store(rank_info: RankInfo, key: str, proposal: str) -> str:
    store, restarts = rank_info.store, os.environ.get("TORCHELASTIC_RESTART_COUNT")
    if restarts is None:
        return str(store.compare_set(key, "", proposal).decode())
    # torchrun keeps its store across restarts, and nodes count restarts differently. An id is an earlier attempt's
    # if this rank has joined it already, or this node did under another count, or another rank found it so.
    node = _digest(socket.gethostname(), os.getppid())
    for attempt in itertools.count():
        slot = f"{key}/{attempt}"
        if (
            not store.add(f"{slot}/over", 0)
            and store.add(f"{slot}/rank/{rank_info.rank}", 1) == 1
            and store.compare_set(f"{slot}/node/{node}", "", restarts).decode() == restarts
        ):
            return str(store.compare_set(slot, "", proposal).decode())
        store.add(f"{slot}/over", 1)
    raise AssertionError("unreachable")


def launch_id(rank_info: RankInfo) -> str:
    """The same on every rank of a launch, whether or not the rank has reached the job's store."""
    return _derived(rank_info, "start-up")


def _derived(rank_info: RankInfo, which: str) -> str:
    job = [os.environ.get(name) for name in _JOB_VARIABLES]
    rendezvous = [os.environ.get(name) for name in _RENDEZVOUS_VARIABLES]
    local_size = os.environ.get("LOCAL_WORLD_SIZE")
    one_launcher = local_size == str(rank_info.world_size)
    if not one_launcher and (any(job) or any(rendezvous)):
        return f"job-{_digest(job, rendezvous, which)}"
    launcher = socket.gethostname(), os.getppid(), start_ticks(os.getppid())
    return f"launch-{_digest(launcher, os.environ.get('TORCHELASTIC_RESTART_COUNT'), which)}"


def start_ticks(pid: int) -> str | None:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    except OSError:
        return None


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


def boot_id() -> str | None:
    """Processes with the same one read the same monotonic clock."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()[:8]
    except OSError:
        return None
