"""Real jobs hang, crash and are stopped. The report gives the status, and leads with the rank that stopped first."""

import contextlib
import signal
import time

import pytest
from campaign import await_status, report, running
from harness import JOBS, ON_CPU, python, slow, timing, torchrun_command


def job(what, folder):
    return running([*torchrun_command(2), JOBS / "ending.py", what], folder / what, ON_CPU, cwd=folder)


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    """Reports on jobs that all stand still together, each taken once the last is past the threshold."""
    folder, names = tmp_path_factory.mktemp("stalled"), ("compile", "checkpoint", "SIGSTOP", "hang")
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name in names:
            jobs[name] = stack.enter_context(job(name, folder))
            await_status(folder / name, "running", jobs[name])
        await_status(folder / "SIGSTOP", "hung", jobs["SIGSTOP"])
        reports = {"hang": await_status(folder / "hang", "hung", jobs["hang"])}
        reports.update({name: report(folder / name) for name in names[:-1]})
    return {**reports, "afterwards": report(folder / "hang")}


@timing
def test_a_hang_is_named_while_the_job_hangs_and_before_any_bottleneck(stalled):
    hang, bottleneck = stalled["hang"]["findings"][:2]
    assert (hang["kind"], hang["ranks"], hang["waiting_ranks"]) == ("hang", [1], [0])
    assert (hang["iteration"], hang["spans"], bottleneck["kind"]) == (12, ["augment"], "slow_rank")
    assert hang["evidence"][0] == "Rank 0 waited in all_reduce (number 12 in group 0)."
    assert hang["stack"][-1].endswith(" in wait_for_ever")
    assert stalled["hang"]["verdict"] == hang["message"]


def test_a_hang_is_still_named_once_the_job_has_been_ended(stalled):
    finding = stalled["afterwards"]["findings"][0]
    assert (stalled["afterwards"]["status"], finding["kind"], finding["ranks"]) == ("stopped", "hang", [1])


def test_a_rank_that_can_write_nothing_is_named(stalled):
    assert stalled["SIGSTOP"]["findings"][0]["ranks"] == [1]
    assert "rank 1 has stopped responding" in stalled["SIGSTOP"]["verdict"]


@pytest.mark.parametrize("name", ["compile", "checkpoint"])
def test_a_long_first_iteration_or_checkpoint_is_no_hang(stalled, name):
    assert stalled[name]["status"] == "running"
    assert "hang" not in [finding["kind"] for finding in stalled[name]["findings"]]


@pytest.mark.parametrize(
    ("what", "kind", "verdict"),
    [
        ("raise", "crash", "Rank 1 crashed in train iteration 12 (augment): ValueError: a bad batch"),
        pytest.param("exit", "crash", "Rank 1 crashed in train iteration 12 (augment): SystemExit: 3", marks=slow),
        (
            "SIGKILL",
            "crash",
            "Rank 1 died with no error message, as on SIGKILL or a segmentation fault, in train iteration 12 (augment)",
        ),
        pytest.param("SIGTERM", "crash", "Rank 1 got SIGTERM before any other, in train iteration 12", marks=slow),
        ("leave", "crash", "Rank 1 left after train iteration 11, while others went on"),
        ("timeout", "hang", "The job hung: rank 1 is stuck in train iteration 12 (augment)"),
    ],
)
@timing
def test_the_rank_that_stopped_first_is_named_with_who_waited(what, kind, verdict, tmp_path):
    with job(what, tmp_path) as process:
        process.wait(120)
    result = report(tmp_path / what)
    finding = result["findings"][0]
    assert (result["status"], finding["kind"], finding["ranks"], finding["waiting_ranks"]) == (
        "crashed",
        kind,
        [1],
        [0],
    )
    assert result["verdict"].startswith(verdict)
    assert finding["evidence"][0].startswith("Rank 0 waited in all_reduce")
    assert "Only rank 0 ran the span logging." in result["notes"]


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)])
@timing
def test_a_signal_to_the_whole_job_stops_it(number, tmp_path):
    with job("nothing", tmp_path) as process:
        await_status(tmp_path / "nothing", "running", process)
        time.sleep(1)
        process.send_signal(number)
        process.wait(120)
    result = report(tmp_path / "nothing")
    assert (result["status"], result["verdict"][:33]) == ("stopped", "The job was stopped from outside.")


@pytest.mark.parametrize("depth", [0, 40])
def test_an_error_in_a_loaders_worker_is_given_with_its_own_line_and_message(depth):
    source = """import sys, torch
def read(path, depth):
    return again(path, depth - 1) if depth else open(path)
def again(path, depth):
    return read(path, depth)
class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return torch.ones(2) if index < 7 else read(f"image-{index}.jpg", int(sys.argv[1]))
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(Images(), num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
"""
    python(source, depth, env={**ON_CPU, "RANKPROF": 1}, check=False)
    finding = report("rankprof-runs")["findings"][0]
    assert (finding["location"]["function"], finding["location"]["line"]) == ("read", 3)
    assert "FileNotFoundError: [Errno 2] No such file or directory: 'image-7.jpg'" in finding["message"]
