"""Ranks that disagree, nodes, restarts, and jobs that share a folder. All on gloo."""

import sys
from pathlib import Path

import pytest
from harness import ON_CPU, finish, free_port, rows, run_folder, script, slow, start, timing, torchrun, torchrun_command
from records import export

import rankprof
from rankprof.hooks.record.identity import find_rank_info

TRAIN = """
    import os, sys, planted, torch, torch.distributed as dist, rankprof
    planted.start()
    with rankprof.profile(sys.argv[1], meta={"port": os.environ["MASTER_PORT"]}):
        for _ in rankprof.iterate(range(4)):
            dist.all_reduce(torch.ones(1))
    planted.finish()
"""


@pytest.fixture(scope="module")
def disagreeing(tmp_path_factory):
    source = """
        import contextlib, os, planted, torch, torch.distributed as dist, rankprof
        from rankprof.hooks.iterations import barrier

        planted.start()
        rank = dist.get_rank()

        def case(name, profiled=True, **options):
            dist.barrier()
            return rankprof.profile(name, config=name, warmup=0, **options) if profiled else contextlib.nullcontext()

        def train(count, together=True):
            for _ in rankprof.iterate(range(count)):
                with rankprof.span(f"only on {rank}"):
                    if together:
                        dist.all_reduce(torch.ones(1))

        with case("uneven"):
            train(3 + 2 * rank, together=False)
        with case("uneven-gated", barrier=True):
            train(3 + 2 * rank, together=False)
        with case("idle-rank"):
            train(3 * rank, together=False)
        with case("one-rank", profiled=rank == 0):
            train(3)
        barrier.MIN_TIMEOUT_S = 1
        with case("one-rank-gated", profiled=rank == 1, barrier=True):
            train(3)
        planted.finish()
    """
    return torchrun(2, source, folder=tmp_path_factory.mktemp("disagreeing"), env=ON_CPU)


def test_ranks_may_run_different_iterations_and_spans(disagreeing):
    run = rankprof.load(disagreeing.folder / "uneven")
    assert [len(rows(run, "spans", rank=rank, name=f"only on {rank}")) for rank in (0, 1)] == [3, 5]
    assert "ranks timed different numbers of train iterations (3 on rank 0, 5 on rank 1)" in disagreeing.stderr


def test_a_rank_with_no_iteration_is_still_part_of_the_run(disagreeing):
    assert rankprof.load(disagreeing.folder / "idle-rank").missing_ranks == []
    assert "Rank 0 ran no train iteration" in disagreeing.stderr


@timing
def test_gating_ends_with_one_warning_when_a_rank_leaves(disagreeing):
    run = rankprof.load(disagreeing.folder / "uneven-gated")
    assert [row["gated"] for row in rows(run, "iterations", rank=1)] == [True] * 4 + [False]
    assert sum("a rank has left its profile" in line for line in disagreeing.said) == 1


@timing
def test_a_job_runs_with_one_rank_profiled_and_barriers_get_one_warning(disagreeing):
    for name, missing in (("one-rank", 1), ("one-rank-gated", 0)):
        with pytest.warns(UserWarning, match=f"no record of rank {missing}"):
            assert rankprof.load(disagreeing.folder / name).table("iterations")["gated"] == [False] * 3
    assert sum("none came in 1 s" in line for line in disagreeing.said) == 1
    assert disagreeing.stderr.count(f"rankprof export node0/{run_folder(disagreeing.folder / 'one-rank').name} ") == 1


@timing
def test_each_run_prints_its_summary_once(disagreeing):
    assert sum(line.startswith("rankprof: uneven, 2 ranks") for line in disagreeing.said) == 1


def run_together(commands, env=None):
    processes = [start(command, ".", {**ON_CPU, **(env or {})}) for command in commands]
    return [finish(process, ".") for process in processes]


def test_nodes_with_no_shared_disk_merge_offline_though_both_have_a_local_rank_0():
    job, port = script(TRAIN), free_port()
    run_together([*torchrun_command(1, "--nnodes=2", "--rdzv-id=a", port=port), job, f"node{node}"] for node in (0, 1))
    assert not list(Path().glob("node*/*/step_time_summary.csv"))
    assert export("node0", "node1", "-o", "out") == 0
    assert [line.split(",")[:2] for line in Path("out/peak_memory.csv").read_text().split()[1:]] == [
        ["world2", "0"],
        ["world2", "1"],
    ]


@slow
def test_two_jobs_that_share_a_folder_are_kept_apart():
    job = script(TRAIN)
    run_together([*torchrun_command(2), job, "runs"] for _ in range(2))
    runs = [rankprof.load(folder) for folder in Path("runs").glob("2*")]
    assert [len(run.table("iterations")["rank"]) for run in runs] == [8, 8]
    assert [len({record.fact("meta", dict)["port"] for record in run.records}) for run in runs] == [1, 1]


@slow
def test_each_restart_is_a_run_of_its_own_even_if_a_rank_missed_the_last():
    source = """
        import os, time, torch.distributed as dist, rankprof
        attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        # torchrun's store outlives an attempt. A fake group has it, and none of gloo's stale addresses.
        import torch.testing._internal.distributed.fake_pg
        store, _, _ = next(dist.rendezvous("env://"))
        dist.init_process_group("fake", store=store, rank=rank, world_size=2)

        def meet(name):
            store.set(f"{attempt}/{name}/{rank}", "")
            store.wait([f"{attempt}/{name}/{1 - rank}"])

        meet("start")
        if attempt == 0 and rank == 1:
            meet("end")
            raise SystemExit(1)
        time.sleep(0.5 * (attempt == 1 and rank == 0))
        with rankprof.profile("runs", meta={"attempt": attempt}):
            list(rankprof.iterate(range(3)))
        meet("end")
        raise SystemExit(int(attempt == 1))
    """
    torchrun(2, source, env=ON_CPU, options=["--max-restarts=2", "--monitor-interval=0.1"])
    found = sorted(
        [path.read_text().split('"attempt":')[1][0] for path in sorted(folder.glob("*.jsonl"))]
        for folder in Path("runs").glob("2*")
    )
    assert found == [["0"], ["1", "1"], ["2", "2"]]
    assert rankprof.load("runs").meta == {"attempt": 2}


@slow
def test_ranks_with_no_store_agree_on_an_id_and_a_repeated_id_overwrites_nothing():
    job = script("import rankprof\nwith rankprof.profile('runs'): list(rankprof.iterate(range(3)))")
    slurm = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 2, **ON_CPU}
    for _ in range(2):
        processes = [start([sys.executable, job], ".", {**slurm, "SLURM_PROCID": rank}) for rank in (0, 1)]
        for process in processes:
            finish(process, ".")
    runs = [rankprof.load(folder) for folder in sorted(Path("runs").glob("job-*"))]
    assert [len(run.table("iterations")["rank"]) for run in runs] == [6, 6]
    assert runs[1].id == f"{runs[0].id}.2" == rankprof.load("runs").id


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, (3, 8)),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, (0, 1)),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, (0, 1)),
    ],
)
def test_without_a_process_group_the_rank_comes_from_the_launchers_variables(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_rank_info()[:2] == expected
