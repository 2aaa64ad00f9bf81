"""`rankprof report --markdown` says what the report says, and not whose job it is."""

import getpass
import json
import re
import socket
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from outputs import printed, report_json
from records import iterations, write_rank
from synthetic import write_ddp

from rankprof.anonymous import Anonymiser
from rankprof.schema import CRASHED, Heartbeat, Incident

MARKUP = "<img src=x> **b** _i_ `c` [l](u) | @you #1 $x$ ~~s~~ :smile: &amp;\n# title"


def shown(markdown):
    """The text that a reader sees, and the kinds of element that hold it."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    tokens = [each for block in blocks for each in (block, *(block.children or ()))]
    return " ".join(each.content for each in tokens if each.type == "text"), {each.type for each in tokens}


def test_it_has_the_finding_and_the_figures_and_users_text_stays_text():
    folder = write_ddp("runs", extra=lambda rank, _: {"forward": 30 * (rank == 2)}, config=MARKUP, span=MARKUP)
    markdown, report = printed("report", folder, "--markdown"), report_json(folder)
    text, elements = shown(markdown)
    assert report["verdict"] in " ".join(text.split())
    assert f"train: {report['phases']['train']['step_time_ms']:.2f} ms per iteration" in text
    assert text.count(MARKUP.replace("\n", "\\n")) == 2
    assert "table_open" in elements and not re.search(r"@|#1|\$|:smile:", re.sub(r"&#\d+;", "", markdown))
    assert elements.isdisjoint({"html_inline", "html_block", "em_open", "code_inline", "link_open", "s_open"})


def test_a_crash_on_another_machine_names_no_user_host_or_folder():
    stack = (
        f"/lustre/home/jmeyer/{'deep/' * 19}train.py:7 in main",
        "/lustre/home/jmeyer/venv/lib/python3.11/site-packages/torch/serialization.py:12 in load",
    )
    error = "OSError: jmeyer cannot read '/lustre/home/jmeyer/a b/x.pt' from gpu-17.hpc.uni.edu, gpu-18 or 10.1.2.3"
    lines = [*iterations([10] * 8), Heartbeat(10**8, 0, [], stack=stack), Incident(10**8, "exception", error)]
    path = write_rank(
        Path("home/okafor/runs").absolute(),
        lines,
        status=CRASHED,
        host="gpu-17.hpc.uni.edu",
        run_id="ab-jmeyer-1",
        config="jmeyer_test",
    )
    path.write_bytes(path.read_bytes() + b'{"torn')
    whole = json.dumps(report_json(path.parent))
    text, _ = shown(printed("report", path.parent, "--markdown"))
    for name in ("jmeyer", "okafor", "lustre", "gpu-17", "gpu-18", "uni.edu", "10.1.2.3", "deep", str(Path.cwd())):
        assert (name in whole, name in text) == (True, False), name
    assert "Look at train.py:7 in main." in text and "torch/serialization.py:12 in load" in text


def test_two_hosts_can_still_be_told_apart():
    folder = write_ddp(
        "runs", 8, extra=lambda rank, _: {"forward": 30 * (rank >= 4)}, header=lambda rank: {"host": f"dgx{rank // 4}"}
    )
    assert "Host HOST2 (ranks 4-7) is slow" in printed("report", folder, "--markdown")


def test_a_trace_gives_its_kernels_and_not_the_host_in_its_files_name():
    events = [
        {"ph": "X", "cat": "kernel", "name": "gemm<a*, b*>", "pid": 0, "tid": 7, "ts": 10, "dur": 500, "args": {}}
    ]
    folder = Path("Users/okafor/traces")
    folder.mkdir(parents=True)
    (folder / "trainbox_4242.1700000000.pt.trace.json").write_text(json.dumps({"traceEvents": events}))
    (folder / "otherbox_4243.1700000000.pt.trace.json").write_text('{"traceEvents": [{"ph')
    assert "otherbox" in json.dumps(report_json(folder))
    text, _ = shown(printed("report", folder, "--markdown"))
    assert "gemm<a*, b*>" in text and not re.search("okafor|trainbox|otherbox", text)


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("at /Users/Ann Lee/my code/run.py:3 in f.", "at run.py:3 in f."),
        (r"no file C:\Users\bo\data.bin.", "no file PATH."),
        ("see ~/x/y.py:1 and ../carol/z.py:2", "see y.py:1 and z.py:2"),
        ("GET https://store.corp.example/a/b failed", "GET PATH failed"),
        (
            "connect to (head-node, 29500), master:29500, [peer]:4100",
            "connect to (ADDRESS, 29500), ADDRESS:29500, [ADDRESS]:4100",
        ),
        ("closed by peer [fe80::1ff:fe23]:4100", "closed by peer [ADDRESS]:4100"),
        ("failed in run exp7.", "failed in run RUN."),
        ("N7 and n7_log, but not conn7", "HOST1 and HOST1_log, but not conn7"),
        *(
            (same, same)
            for same in (
                "1,000 tokens/s and 3 GB/s, or I/O, a / b",
                "big.py:1234 in f, inside torch/nn/module.py:1775 in g",
                "aten::add, at::native::fill and model.layers.0.net at 12:30:01, in 2.1.0",
            )
        ),
    ],
)
def test_what_is_taken_out_and_what_is_kept(text, cleaned):
    assert Anonymiser(["n7"], ["exp7"], [], [])(text) == cleaned


def test_this_machines_names_are_taken_out_too():
    assert Anonymiser([], [], [], [])(f"{getpass.getuser()} on {socket.gethostname()}") == "USER on HOST1"
