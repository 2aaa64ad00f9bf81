"""How `RANKPROF=1` reaches a job, and which of its processes write. All on the CPU."""

import shutil
import sys
from pathlib import Path

import pytest
from harness import ON_CPU, finish, free_port, python, rows, run, script, slow, start

import rankprof

ON = {**ON_CPU, "RANKPROF": 1}
TRAIN = """
    import os, sys, torch, torch.distributed as dist

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.nn.Linear(2, 2)(torch.ones(2)).detach()

    def train(rank=None, world_size=None, port=None, **loading):
        model = torch.nn.Linear(2, 2)
        if rank is not None:
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
            model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in torch.utils.data.DataLoader(Batches(), **loading):
            model(batch).sum().backward()
            optimizer.step()
        if rank is not None:
            dist.barrier()
            dist.destroy_process_group()

    if __name__ == "__main__":
"""


def program(*lines):
    return TRAIN + "".join(f"        {line}\n" for line in lines)


def iterations_by_run():
    """For each run, the finished iterations of each rank."""
    runs = [rankprof.load(folder) for folder in Path("rankprof-runs").iterdir() if folder.name != "latest"]
    assert {run.status for run in runs} == {"finished"}
    return [[len(rows(run, "iterations", rank=rank, finished=True)) for rank in range(run.world_size)] for run in runs]


@pytest.mark.parametrize("value", [None, "", "0"])
def test_without_the_variable_nothing_of_ours_is_imported(value):
    job = run([sys.executable, "-c", "import sys; print('rankprof' in sys.modules)"], env={"RANKPROF": value})
    assert job.stdout == "False\n"


def test_with_it_a_process_that_never_imports_torch_loads_no_hook_and_may_ask_about_torch():
    source = "import importlib.util, sys; importlib.util.find_spec('torch'); print(sorted(sys.modules))"
    job = run([sys.executable, "-c", source], env=ON)
    assert ("'rankprof.startup'" in job.stdout, "'torch'" in job.stdout, "hooks" in job.stdout) == (True, False, False)
    assert job.stderr == ""


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_loader_workers_write_and_say_nothing(context):
    job = python(program(f"train(num_workers=1, multiprocessing_context={context!r})"), env={**ON, "RANK": 0})
    assert (iterations_by_run(), len(job.said)) == ([[4]], 1)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_from_multiprocessing_make_one_run(method):
    launch = f"torch.multiprocessing.start_processes(train, (2, {free_port()}), 2, start_method={method!r})"
    job = python(program(launch), env=ON)
    assert (iterations_by_run(), job.said) == ([[4, 4]], ["rankprof: dp2-tp1-pp1-cp1-noRC, 2 ranks on cpu, finished"])


@slow
def test_two_process_groups_with_one_parent_give_two_runs():
    job, ports = script(program("train(*map(int, sys.argv[1:]))")), (free_port(), free_port())
    for process in [start([sys.executable, job, rank, 2, port], ".", ON) for port in ports for rank in (0, 1)]:
        finish(process, ".")
    assert iterations_by_run() == [[4, 4], [4, 4]]


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI")
def test_ranks_under_mpirun_make_one_run_with_no_process_group():
    allow = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    run(["mpirun", "--oversubscribe", "-n", 2, sys.executable, script(program("train()"))], env={**ON, **allow})
    assert iterations_by_run() == [[4, 4]]


def test_a_script_that_never_trains_is_told_what_to_add():
    job = python(program("torch.nn.Linear(2, 2)(torch.ones(2))"), env=ON)
    (said,) = job.said
    assert "never trained" in said
    assert "rankprof.iteration(" in said
    assert not Path("rankprof-runs").exists()


def test_a_script_that_takes_gradients_in_eval_mode_with_no_optimizer_runs_inference():
    loop = "for _ in range(5): torch.autograd.grad(model(x).sum(), x)"
    python(program("model, x = torch.nn.Linear(2, 2).eval(), torch.ones(2, requires_grad=True)", loop), env=ON)
    assert rankprof.load("rankprof-runs").table("iterations")["phase"] == ["inference"] * 5


def test_profile_takes_over_and_a_bad_variable_is_reported_once():
    job = python(
        program("import rankprof", "with rankprof.profile('mine'): train()"), env={**ON, "RANKPROF_WARMUP": "x"}
    )
    assert len(rankprof.load("mine").table("iterations")["rank"]) == 4
    assert not Path("rankprof-runs").exists()
    assert [line.split()[1] for line in job.said] == ["ignoring", "world1,"]
