"""rankprof takes no name that a job may use, and replaces only what it wrote."""

import os
import stat
import sys
import time
from pathlib import Path

import pytest
from harness import ROOT, run_folder

import rankprof
from rankprof.cli import main

RECORDED = str(ROOT / "tests/recorded/format-1")
COMMANDS = pytest.mark.parametrize("command", [("report", RECORDED, "--html"), ("timeline", RECORDED, "-o")])


def profile(folder):
    with rankprof.profile(folder):
        list(rankprof.iterate(range(3)))


def test_the_jobs_own_latest_link_stays():
    Path("out/step-100").mkdir(parents=True)
    Path("out/latest").symlink_to("step-100")
    profile("out")
    assert os.readlink("out/latest") == "step-100"
    assert len(rankprof.load("out").table("iterations")["rank"]) == 3


def test_the_job_can_write_a_file_called_latest_while_it_runs_and_after():
    with rankprof.profile("out"):
        for step in rankprof.iterate(range(3)):
            while not list(Path("out").glob("*latest/rank-*")):
                time.sleep(0.01)
            Path("out/latest").write_text(f"global_step{step}")
    profile("out")
    assert Path("out/latest").read_text() == "global_step2"


def test_a_link_that_an_earlier_run_left_in_the_jobs_folder_is_cleared_away():
    profile("out")
    Path("out/latest").symlink_to(run_folder("out").name)
    profile("out")
    assert not os.path.lexists("out/latest")


def test_our_own_folder_has_a_latest_link():
    profile("rankprof-runs")
    assert Path("rankprof-runs/latest").resolve() == run_folder("rankprof-runs")


@COMMANDS
@pytest.mark.parametrize("content", ["import torch\n", "<!doctype html>\n<html><p>Mine", '{"traceEvents": []}'])
def test_a_file_that_we_did_not_write_is_kept(command, content, capsys):
    Path("train.py").write_text(content)
    assert (main([*command, "train.py"]), Path("train.py").read_text()) == (2, content)
    assert "train.py exists and this command did not write it" in capsys.readouterr().err


@COMMANDS
def test_a_link_to_a_record_is_not_written_through(command):
    profile("runs")
    record = run_folder("runs") / "rank-00000.jsonl"
    before = record.read_bytes()
    Path("page").symlink_to(record)
    assert (main([*command, "page"]), record.read_bytes()) == (2, before)


@COMMANDS
def test_our_own_file_is_replaced_and_keeps_its_mode(command):
    assert main([*command, "ours"]) == 0
    Path("ours").chmod(0o600)
    first = Path("ours").stat().st_ino
    assert main([*command, "ours"]) == 0
    assert (Path("ours").stat().st_ino != first, stat.S_IMODE(Path("ours").stat().st_mode)) == (True, 0o600)


def test_a_tilde_means_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    profile("~/runs")
    assert main(["report", "~/runs", "--html=~/x.html"]) == main(["export", "~/runs", "--output=~/table"]) == 0
    assert (os.listdir(), sorted(os.listdir("home"))) == (["home"], ["runs", "table", "x.html"])


def test_a_sweep_says_which_of_the_users_files_it_renamed(capsys):
    Path("out").mkdir()
    Path("out/sweep.csv").write_text("mine")
    Path("s.toml").write_text(f"command = [{sys.executable!r}, '-c', '1/0']\ngrid.dp = 1\n")
    main(["sweep", "s.toml", "-o", "out"])
    assert Path("out/sweep.csv.old1").read_text() == "mine"
    assert "out/sweep.csv is kept as sweep.csv.old1" in capsys.readouterr().err
