"""The pages of sweeps, predictions, goodput and kernel traces, in a real browser."""

import sys
from pathlib import Path

import pages
import predicting
import pytest
from harness import script
from kernel_traces import entry, refusal, step, write_dumps, write_trace
from outputs import as_json
from pages import PAGE, check_both_widths, check_finding, figure, rows, show, text, texts, tiles
from records import write_rank

from rankprof.cli import main
from rankprof.schema import CRASHED, EXCEPTION, FINISHED, End, Incident, Iteration, Save

chromium, driver, pytestmark = pages.chromium, pages.driver, pages.needs_browser

S, ABOUT = 10**9, "\N{ALMOST EQUAL TO}"
JOB = """
    import os, sys, time
    from rankprof.hooks.record.encoder import Encoder
    from rankprof.schema import Fact, Header, Iteration
    ranks, folder = int(sys.argv[1]), os.environ["RANKPROF_DIR"] + "/run"
    if ranks == 3:
        sys.exit(1)
    os.mkdir(folder)
    for rank in range(ranks):
        lines = [Header("run", rank, ranks, "host", 1, "cuda", {}, {}, time.time_ns()), Fact("config", f"dp{ranks}")]
        lines += (Iteration("train", n, 0, 10**8, 10**8, 0, *[ranks << 30] * 3, tokens=100) for n in range(5))
        with open(f"{folder}/rank-{rank:05d}.jsonl", "wb") as file:
            file.write(b"".join(map(Encoder().encode, lines)))
"""


def test_a_sweeps_page_has_each_config_fastest_first(driver, capsys):
    command = [sys.executable, str(script(JOB)), "{ranks}", "--{config}"]
    Path("s.toml").write_text(f"command = {command!r}\n[grid]\ndp = [1, 2, 3, 4]\n")
    assert "--html needs results" in refusal(capsys, "sweep", "s.toml", "--dry-run", "--html", PAGE)
    show(driver, "sweep", "s.toml", "--memory-limit", "3GiB")
    assert "dp2" in text(driver, "h1") and tiles(driver)["Best throughput"] == "2,000 tokens/s"
    ran = rows(figure(driver, "The configs that ran"))
    assert [(row["Tokens/s"], row["Reserved, GiB"], row["Note"]) for row in ran] == [
        ("2,000", "2.00", ""),
        ("1,000", "1.00", ""),
        ("4,000", "4.00", "over the limit"),
    ]
    assert "MFU" not in ran[0] and "Samples/s" not in ran[0]
    (failed,) = rows(figure(driver, "Configs with no result"))
    assert failed["Status"] == "failed" and "exit status 1" in failed["Reason"]
    check_both_widths(driver)


def test_a_predicted_figure_is_marked_and_a_measured_one_is_not(driver):
    known = predicting.LABELS[::5]
    times = "".join(f"{label},{predicting.measured(label).iteration_ns / 1e6}\n" for label in known)
    Path("step_time_summary.csv").write_text(f"optimization_config,iteration_time_ms\n{times}")
    Path("s.toml").write_text(predicting.FILE)
    show(
        driver, "predict", "s.toml", "--from", "step_time_summary.csv", "--memory-limit", "6GiB", "--explain", known[1]
    )
    layouts = rows(figure(driver, "Time and memory of each layout"))
    assert sorted(row["Config"] for row in layouts) == sorted(predicting.LABELS)
    assert {row["Config"] for row in layouts if not row["Iteration, ms"].startswith(ABOUT)} == set(known)
    assert all(row["Peak, GiB"].startswith(ABOUT) for row in layouts)
    misses = ["no" in row["Fits"] for row in layouts]
    assert (misses, set(misses), text(driver, ".badge")) == (sorted(misses), {False, True}, "Prediction")
    assert list(tiles(driver))[:2] == ["Measured iteration time", "Predicted peak memory"]
    assert all(row["GiB"].startswith(ABOUT) for row in rows(figure(driver, f"Predicted peak memory of {known[1]}")))
    check_both_widths(driver)


def write_attempts():
    """Each runs 50 iterations of 1 s, and saves for 2 s in the twentieth. Two crash, and lose the last 31 s."""
    for place, status in enumerate((CRASHED, CRASHED, FINISHED)):
        lines = [Save(19 * S, 2 * S, True)]
        for number in range(50):
            ns = (3 if number == 19 else 1) * S
            lines.append(Iteration("train", number, (number + 2 * (number > 19)) * S, ns, ns))
        lines += [*[Incident(52 * S, EXCEPTION, "ValueError: <b>no</b>")] * (status == CRASHED), End(52 * S, status, 1)]
        header = {"wall_ns": 10**18 + 74 * place * S, "script": "train.py", "host": "node7"}
        write_rank("runs", lines, run_id=f"attempt{place}", status=None, **header)


def test_goodputs_page_says_where_the_time_went_and_why_attempts_failed(driver):
    write_attempts()
    show(driver, "goodput", "runs")
    assert tiles(driver) == {"Goodput": "44%", "Wall time": "3.3 min", "Attempts": "3", "Lost work": "62.0 s"}
    shares = {row["Spent on"]: row["Share"] for row in rows(figure(driver, "Where the job"))}
    assert shares == {"training": "44.0%", "lost work": "31.0%", "checkpointing": "3.0%", "between attempts": "22.0%"}
    assert ["<b>no</b>" in row["Failure"] for row in rows(figure(driver, "Why attempts failed"))] == [True] * 2
    assert texts(driver, ".problem")[0] == "Host node7 failed first in 2 attempts."
    check_both_widths(driver)


def test_the_page_of_traces_shows_the_straggler_and_its_kernels(driver):
    for rank in range(4):
        write_trace(f"traces/{rank}.json", step(0, 300 if rank == 2 else 100, extra="long_name" * 20), rank, 4)
    show(driver, "report", "traces")
    times = figure(driver, "Device time on each rank")
    assert [row["Computing"] for row in rows(times)] == ["0.15", "0.15", "0.35", "0.15"]
    times.find_element("xpath", ".//button[.='Computing']").click()
    assert [row["Rank"] for row in rows(times)] == ["2", "0", "1", "3"]
    assert rows(figure(driver, "Where rank 2"))[0]["Name"] == "ampere_bf16_gemm_128x64"
    check_finding(driver, as_json("report", "traces"), "slow_rank")


def test_the_page_of_dumps_marks_the_rank_that_stopped_first(driver):
    done, pending = entry("0", 1, state="completed"), entry("0", 2)
    write_dumps("dumps", [[done, pending], [done], [done, pending]], {"0": [0, 1, 2]})
    show(driver, "report", "dumps")
    assert texts(driver, ".rank-grid .red") == ["1"]
    check_finding(driver, as_json("report", "dumps"), "hang")


@pytest.mark.parametrize("command", [["goodput", "runs"], ["predict", "s.toml", "--json"]])
def test_a_page_replaces_only_a_page(command, capsys):
    write_attempts()
    Path("s.toml").write_text(predicting.FILE)
    assert "this command did not write it" in refusal(capsys, *command, "--html", "s.toml")
    assert [main([*command, "--html", "new/page.html"]) for _ in range(2)] == [0, 0]
    assert Path("s.toml").read_text() == predicting.FILE
