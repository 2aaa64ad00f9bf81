"""The label comes from what the job does."""

import csv
import sys
from pathlib import Path

import pytest
import torch
from harness import ON_CPU, csv_values, python, slow, torchrun

import rankprof
from rankprof.cli import main

# Each with how many ranks work on tokens of their own.
LABELS = {
    "ring_under_ddp": ("dp1-tp1-pp1-cp4-noRC", 4),
    "rings_of_two_under_ddp": ("dp2-tp1-pp1-cp2-noRC", 4),
    "hand_written_data_parallel": ("dp4-tp1-pp1-cp1-noRC", 4),
    "tensor_parallel_under_ddp": ("dp2-tp2-pp1-cp1-noRC", 2),
    "pipeline_under_ddp": ("dp2-tp1-pp2-cp1-noRC", 2),
    **({"unflattened_mesh": ("dp2-tp2-pp1-cp1-noRC", 2)} if torch.__version__ >= "2.10" else {}),
}
UNKNOWN = "unexplained_exchange", "statistics_between_updates", "gathers_under_ddp"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    names = *LABELS, *UNKNOWN, "mislabelled"
    return torchrun(4, "layouts.py", *names, env=ON_CPU, folder=tmp_path_factory.mktemp("labels"))


@pytest.mark.parametrize("name", LABELS)
def test_the_label_and_the_tokens_follow_from_the_groups_that_the_job_communicates_in(job, name):
    run, (label, shares) = rankprof.load(job.folder / name), LABELS[name]
    (mean_ms,) = csv_values(job.folder / name, "step_time_summary.csv")
    assert (run.config, run.throughput["train"]["tokens_per_s"]) == (label, pytest.approx(shares * 100e3 / mean_ms))
    assert f"rankprof: {label}, 4 ranks on cpu, finished" in job.said


def test_communication_that_no_axis_explains_gives_no_guess(job):
    assert [rankprof.load(job.folder / name).config for name in UNKNOWN] == ["world4"] * 3
    assert rankprof.load(job.folder / "gathers_under_ddp").throughput["train"]["tokens_per_s"] is None
    assert "The label is only world4, as ranks send to each other outside any ring or pipeline" in job.stderr


def test_a_label_that_contradicts_the_job_is_said_to(job):
    assert "The label dp1-tp8-pp2 contradicts the job: it takes 16 ranks, not 4" in job.stderr
    assert "it says cp1, and the job has cp2; it says RC, and the job recomputes nothing" in job.stderr


def test_a_sweep_fails_a_config_that_the_job_does_not_follow():
    Path("job.py").write_text("import rankprof\nlist(rankprof.iterate(range(9)))")
    Path("s.toml").write_text(f"command = [{sys.executable!r}, 'job.py', '{{tp}}']\ngrid.tp = [1, 2]\n")
    assert main(["sweep", "s.toml", "-o", "out"]) == 0
    results = list(csv.DictReader(Path("out/sweep.csv").read_text().splitlines()))
    assert [row["status"] for row in results] == ["ok", "failed"]
    assert results[1]["reason"].startswith("the label contradicts the job: it takes 2 ranks, not 1")
    assert "tp2" not in Path("out/peak_memory.csv").read_text()


@slow
def test_recomputation_is_seen_in_compiled_code_and_never_denied_where_it_could_hide():
    source = """
        import planted, torch, torch.utils.checkpoint, rankprof

        class Model(torch.nn.Linear):
            def forward(self, x, recomputes):
                if recomputes:
                    return torch.utils.checkpoint.checkpoint(torch.sin, x @ self.weight, use_reentrant=False)
                return torch.sin(x @ self.weight)

        class Unknown(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.sin()

            @staticmethod
            def backward(ctx, gradient):
                with torch.enable_grad():
                    torch.ones(1, requires_grad=True).sin().backward()
                return gradient

        if torch.__version__ < '2.2':  # whose DDPOptimizer refuses a compiled checkpoint
            import torch._dynamo
            torch._dynamo.config.optimize_ddp = False

        def train(name, model, step):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with rankprof.profile(name):
                for _ in range(3):
                    step().sum().backward()
                    optimizer.step()

        planted.start()
        model, x = torch.nn.parallel.DistributedDataParallel(Model(2, 2, bias=False)), torch.ones(2, 2)
        train("unknown", model, lambda: Unknown.apply(model(x, False)))
        for name, recomputes in (("plain", False), ("checkpointed", True)):
            torch.compiler.reset()
            compiled = torch.compile(model, backend="aot_eager")
            train(name, model, lambda: compiled(x, recomputes))
        train("compiled earlier", model, lambda: compiled(x, True))
        planted.finish()
    """
    torchrun(2, source, env=ON_CPU)
    labels = [rankprof.load(name).config for name in ("unknown", "plain", "checkpointed", "compiled earlier")]
    plain = "-noRC" if torch.__version__ >= "2.2" else ""  # there, compiled code could hide a checkpoint from us
    assert labels == [f"dp2-tp1-pp1-cp1{ending}" for ending in ("", plain, "-RC", "")]


@pytest.mark.parametrize(
    ("variables", "world_size"),
    [({"SLURM_PTY_PORT": 40_000}, 1), ({}, 4)],
    ids=["typed in the shell of srun --pty", "a task of srun"],
)
def test_a_lone_process_in_an_interactive_slurm_shell_is_no_rank_of_four(variables, world_size):
    env = {**ON_CPU, "RANKPROF": 1, "SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, **variables}
    job = python("import rankprof\nlist(rankprof.iterate(range(3)))", env=env)
    assert job.said[0].startswith(f"rankprof: world{world_size}, ")
