"""Predictions from the records of real frameworks on simulated CUDA, judged by running what was predicted."""

import json
import re
import sys
from pathlib import Path

import pytest
from harness import JOBS, run, run_in, script, torchrun_command

import rankprof

LLAMA = JOBS / "frameworks/hugging_face_layouts.py"
GRID = "[grid]\ndp = {}\nmicro_batch = [2, 8]\nrecompute = [false, true]\n"


def train(folder, command, **env):
    """Returns each rank's peak."""
    run_in("frameworks-cuda", command, "cuda", {"RANKPROF": 1, "RANKPROF_DIR": folder, "DEVSIM_TFLOPS": 20, **env})
    return rankprof.load(folder).table("ranks")["peak_bytes"]


def answer(*arguments):
    return json.loads(run([sys.executable, "-m", "rankprof", *arguments, "--json"]).stdout)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_two_runs_of_a_hugging_face_model_give_the_peak_of_a_third_with_no_model_table(wrapper):
    def llama(*arguments):
        return ["python", *torchrun_command(2)[1:], LLAMA, *arguments, wrapper]

    train("small", llama(2, 0))
    train("recomputing", llama(8, 1))
    Path("grid.toml").write_text(GRID.format(2))
    layouts = {
        each["config"]: each for each in answer("predict", "grid.toml", "--from", "small", "recomputing")["layouts"]
    }
    assert {label for label, each in layouts.items() if each["measured"]} == {
        "dp2-tp1-pp1-cp1-mb2-noRC",
        "dp2-tp1-pp1-cp1-mb8-RC",
    }
    said, true_bytes = layouts["dp2-tp1-pp1-cp1-mb8-noRC"], train("large", llama(8, 0))
    assert said["peak_bytes"] == pytest.approx(true_bytes, rel=0.06)
    assert all(least <= true <= most for true, (least, most) in zip(true_bytes, said["peak_bytes_interval"]))


def test_the_change_that_is_advised_after_running_out_of_memory_does_fit():
    small = {"DEVSIM_MEMORY_MIB": 2048}
    failing = f"import subprocess, sys\nassert subprocess.call([sys.executable, {str(LLAMA)!r}, '16', '0'])"
    train("failed", ["python", script(failing)], **small)
    (finding, *_) = answer("report", "failed")["findings"]
    advice = re.search("Try micro-batch ([48]) in place of 16, which is predicted to fit", finding["message"])
    assert advice, finding["message"]
    train("advised", ["python", LLAMA, advice[1], 0], **small)
    assert answer("report", "advised")["status"] == "finished"
