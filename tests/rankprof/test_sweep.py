"""`rankprof sweep`: its file as people save it, and its jobs as they fail."""

import csv
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness import ON_CPU, finish, run, script, start, timing

from rankprof.cli import main

FILE = """\
# A sweep
command = "train.py --tp {tp} --pp={pp} 'a b' ${HOME}"
recompute_arguments = ["--recompute", 1]
ranks = 4
memory_limit = "60 GiB"

[grid]
tp = [1, 2]
pp = [2, 4]
recompute = [false, true]

[model]
layers = 6

[env]
Name = "{config}"
"""
PLANNED = """\
dp2-tp1-pp2-cp1-noRC: Name=dp2-tp1-pp2-cp1-noRC train.py --tp 1 --pp=2 'a b' '${HOME}'
dp2-tp1-pp2-cp1-RC: Name=dp2-tp1-pp2-cp1-RC train.py --tp 1 --pp=2 'a b' '${HOME}' --recompute 1
dp1-tp2-pp2-cp1-noRC: Name=dp1-tp2-pp2-cp1-noRC train.py --tp 2 --pp=2 'a b' '${HOME}'
dp1-tp2-pp2-cp1-RC: Name=dp1-tp2-pp2-cp1-RC train.py --tp 2 --pp=2 'a b' '${HOME}' --recompute 1
dp1-tp1-pp4-cp1-noRC: skipped, as pp does not divide layers = 6
dp1-tp1-pp4-cp1-RC: skipped, as pp does not divide layers = 6
dp1-tp2-pp4-cp1-noRC: skipped, as it needs 8 ranks, not 4
dp1-tp2-pp4-cp1-RC: skipped, as it needs 8 ranks, not 4
"""


def plan(content, capsys):
    Path("sweep.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    status = main(["sweep", "sweep.toml", "--dry-run"])
    said = capsys.readouterr()
    return status, said.out or said.err


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        FILE.encode("utf-8-sig"),
        FILE.replace(" --tp ", "\xa0--tp\xa0"),
        FILE.replace("\n", "\r\n"),
        FILE.replace("\n", "\r").rstrip(),
        FILE.replace("[grid]\ntp", "[Grid]\nTP").replace("memory_limit", "Memory-Limit").replace("{pp}", "{PP}"),
        FILE.replace("ranks = 4", 'ranks = "4"').replace("[false, true]", '["noRC", "RC"]'),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_plan(content, capsys):
    assert plan(content, capsys) == (0, PLANNED)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("ranks", "rnaks", 4, "there is no key rnaks; did you mean ranks?"),
        ("[grid]", "[gird]", 7, "did you mean grid?"),
        ("pp = [2, 4]", "pp = [2, 4]\nPP = 1", 10, "pp is given twice"),
        ("pp = [2, 4]", "pp = [2, 4]\niterations = 3", 10, "iterations belongs above the first [table]"),
        ("[false, true]", "[False, True]", 10, "write true or false, in lower case"),
        ('"60 GiB"', "\u201c60 GiB\u201d", 5, "curly quotes"),
        ('"60 GiB"', "60", 5, "not a size with its unit"),
        ("[1, 2]", "1, 2", 8, "square brackets"),
        ("[1, 2]", "[0, 2]", 8, "tp must be a whole number from 1 up"),
        ("{tp}", "{tensor}", 2, "there is no {tensor}"),
        ("'a b'", "> log", 2, "not run by a shell"),
        ("train.py", "A=1 train.py", 2, "variables belong under [env]"),
        ("ranks = 4", "ranks = 3", 7, "no layout of the grid is possible"),
        ("ranks = 4", "ranks\xa0= 4", 4, "a non-breaking space"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, line, cause, capsys):
    status, said = plan(FILE.replace(old, new).encode(errors="surrogateescape"), capsys)
    assert (status, said.count("\n")) == (2, 1)
    assert said.startswith(f"rankprof: error: sweep.toml, line {line}: ")
    assert cause in said


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_that_is_not_utf_8_is_said_not_to_be(encoding, capsys):
    assert plan(f"# caf\xe9\n{FILE}".encode(encoding), capsys) == (
        2,
        "rankprof: error: sweep.toml is not UTF-8; save it as that\n",
    )


def test_an_axis_that_the_command_ignores_is_refused(capsys):
    assert (
        "line 8: tp varies, but the command has no {tp}"
        in plan(FILE.replace("{tp}", "1").replace("{config}", ""), capsys)[1]
    )


JOB = """
    import os, sys, time
    mode, literal = int(sys.argv[1]), sys.argv[2]
    assert literal == "$(touch ran); *"
    with open("started", "a") as file:
        print(mode, os.getpid(), file=file)
    if mode == 5:
        sys.exit("ValueError: no such model")
    os.environ["RANKPROF_CONFIG"] = f"mode{mode}"  # one process stands in for each layout
    import torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    held = torch.ones((200 << 20) * (mode == 1), dtype=torch.uint8)
    while True:
        model(torch.ones(2)).sum().backward()
        time.sleep(3600 if mode == 3 and os.path.exists("stall") else 0.03 * mode)
        torch.empty((mode == 4) << 60, dtype=torch.uint8)
        optimizer.step()
"""


@timing
def test_failures_are_results_and_a_killed_sweep_resumes_without_repeating():
    script(JOB)
    Path("s.toml").write_text(
        f"command = [{sys.executable!r}, 'job.py', '{{tp}}', '$(touch ran); *']\n"
        "max_iterations = 5\n[grid]\ntp = [1, 2, 3, 4, 5]\n"
    )
    command = [sys.executable, "-m", "rankprof", "sweep", "s.toml", "-o", "out"]

    def started():
        return [tuple(map(int, line.split())) for line in Path("started").read_text().splitlines()]

    Path("stall").touch()
    sweep, deadline = start(command, ".", ON_CPU), time.monotonic() + 120
    while not Path("started").exists() or len(started()) < 3:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    sweep.kill()
    assert finish(sweep, ".", check=False).status == -signal.SIGKILL
    Path("stall").unlink()
    job = run(command, env=ON_CPU)
    assert [mode for mode, _ in started()] == [1, 2, 3, 3, 4, 5]
    assert not any(psutil.pid_exists(pid) for _, pid in started())
    rows = list(csv.DictReader(Path("out/sweep.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "out_of_memory", "failed"]
    assert rows[4]["reason"].startswith("ValueError: no such model; see ")
    assert ("Fastest: dp1-tp1-pp1-cp1-noRC" in job.stdout, Path("ran").exists()) == (True, False)
    assert len(Path("out/peak_memory.csv").read_text().split()) == 1 + 3
    limit = f"{float(rows[1]['peak_memory_mb']) + 50:.0f}MiB"
    assert ": dp1-tp2-pp1-cp1-noRC, at " in run([*command, "--memory-limit", limit]).stdout
    assert (run([*command, "--memory-limit", "1MiB"], check=False).status, len(started())) == (1, 6)


@timing
def test_a_job_past_its_time_limit_is_ended_with_all_that_it_started():
    Path("s.toml").write_text(
        "command = \"sh -c 'setsid sleep 600 & echo $! > pid; wait'\"\ntime_limit_s = 1\ngrid.dp = 1\n"
    )
    assert main(["sweep", "s.toml"]) == 1
    assert ",timed_out," in Path("rankprof-sweep/s/sweep.csv").read_text()
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
