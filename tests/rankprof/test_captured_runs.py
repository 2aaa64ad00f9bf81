"""A run's own captures, taken with `torch.profiler` on the CPU, and what the commands make of them."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import ON_CPU, python, traced_names
from kernel_traces import event, launched, reported, write_trace
from records import export, row

import rankprof
from rankprof.cli import main
from rankprof.hooks.iterations.slowdown import SlowdownWatch
from rankprof.schema import WAIT, Detail, Iteration, Request, parse_request


def train(folder, activation=torch.relu):
    model = torch.nn.Linear(32, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rankprof.profile(folder):
        for batch in torch.utils.data.DataLoader(torch.ones(80, 32), batch_size=8):
            with rankprof.span('my "span"'):
                loss = activation(model(batch)).sum()
            loss.backward()
            optimizer.step()


def test_a_capture_is_marked_and_joins_the_report_page_timeline_export_and_comparison(monkeypatch, capsys):
    monkeypatch.setenv("RANKPROF_CAPTURE", "4-5")
    monkeypatch.setenv("RANKPROF_CAPTURE_WITH", "Shapes, stacks")
    train("base")
    (path,) = Path("base/rankprof-latest/captures").iterdir()
    ours = "train_iter_4", "train_iter_5", "data", "forward", "backward", "optimizer", "my 'span'"
    steps = 4 if torch.__version__ < "2.3" else 2  # there, our wrapper of the step lies round our hooks
    assert [traced_names(path).count(name) for name in ours[:2] + ours[3:]] == [1, 1, 2, 2, steps, 2]
    assert "data" in traced_names(path)
    if not torch.profiler.kineto_available():
        pytest.skip("the rest needs the operators that only Kineto's traces have")
    capsys.readouterr()
    (kernels,) = reported(capsys, "base")["kernels"]
    assert (kernels["steps"], kernels["top_of"], kernels["computing_ms"]) == (2, "operators", None)
    assert {each["name"] for each in kernels["by_range"]} >= {"Linear forward", "backward", "my 'span'"}
    assert kernels["by_module"][0]["name"] == "Linear_0"
    assert ("aten::addmm", 8, 16, 32) in [tuple(map(each.get, ("name", "m", "n", "k"))) for each in kernels["matrices"]]

    assert (main(["report", "base", "--html", "page.html"]), main(["timeline", "base", "-o", "line.json"])) == (0, 0)
    assert "<td>aten::addmm</td>" in Path("page.html").read_text()
    events = json.loads(Path("line.json").read_text())["traceEvents"]
    for number, product in zip((4, 5), (each for each in events if each["name"] == "aten::addmm")):
        (iteration,) = (each for each in events if each["name"] == f"train {number}")
        assert iteration["ts"] < product["ts"] < iteration["ts"] + iteration["dur"]
    assert export("base", "-o", "out") == 0
    assert "8x32;32x16->8x16" in Path("out/world1/rank_0/matrix_operator_latency.csv").read_text()

    monkeypatch.delenv("RANKPROF_CAPTURE_WITH")
    train("new", torch.tanh)
    capsys.readouterr()
    assert reported(capsys, "new")["kernels"][0]["matrices"] == []
    main(["compare", "base", "new", "--json"])
    changes = {each["name"]: each["change"] for each in json.loads(capsys.readouterr().out)["kernels"]["changes"]}
    assert (changes["aten::relu"], changes["aten::tanh"]) == ("went", "came")
    path.unlink()
    report = reported(capsys, "base")
    assert (report["kernels"], "is missing" in report["notes"][-1]) == ([], True)


def test_a_devices_kernels_get_a_track_for_each_stream_on_the_timeline(monkeypatch):
    monkeypatch.setenv("RANKPROF_CAPTURE", "4")
    train("runs")
    (path,) = Path("runs/rankprof-latest/captures").iterdir()
    kernels = [*launched("product", 5, 10, 30), *launched("ncclKernel_AllReduce", 8, 20, 40, stream=20)]
    write_trace(path, [event("user_annotation", "train_iter_4", 0, 100), *kernels], world_size=1)
    assert main(["timeline", "runs", "-o", "line.json"]) == 0
    events = json.loads(Path("line.json").read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    first, second = (each for each in events if each.get("cat") == "kernel")
    assert {each["name"]: (tracks[each["tid"]], each["dur"]) for each in (first, second)} == {
        "product": ("kernels, stream 7", 30),
        "ncclKernel_AllReduce": ("kernels, stream 20", 40),
    }
    assert abs(second["ts"] - first["ts"]) == pytest.approx(10)


@pytest.mark.skipif(not torch.profiler.kineto_available(), reason="this PyTorch records no Python calls")
def test_the_jobs_own_profiler_can_record_stacks():
    source = """
        import torch
        with torch.profiler.profile(with_stack=True) as own:
            torch.nn.Linear(2, 2)(torch.ones(2))
        own.export_chrome_trace("own.json")
    """
    python(source, env={**ON_CPU, "RANKPROF": 1})
    assert "nn.Module: Linear_0" in traced_names(Path("own.json"))


def test_a_span_may_outlast_its_capture(monkeypatch):
    monkeypatch.setenv("RANKPROF_CAPTURE", "2")
    model, spans = torch.nn.Linear(2, 2), [rankprof.span("long")]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with rankprof.profile("runs"):
        for number in range(6):
            model(torch.ones(2)).sum().backward()
            if number in (2, 4):
                spans[0].__enter__() if number == 2 else spans[0].__exit__(None, None, None)
            optimizer.step()
    (path,) = Path("runs/rankprof-latest/captures").iterdir()
    assert traced_names(path).count("long") == 1


def test_a_request_carries_its_extras_and_no_other_word():
    request = Request(1, 2, 3, (4,), ("shapes", "stacks"))
    assert (parse_request(request.encode()), parse_request(b"1 2 3 other")) == (request, None)


@pytest.mark.parametrize(
    ("rank", "slow_count", "waiting_ms", "asks_at"),
    [(3, 40, 10, 29), (3, 40, 110, None), (0, 40, 110, 49), (3, 9, 10, None)],
    ids=["the cause", "a rank that waits", "rank 0 when no rank is the cause", "a short spell"],
)
def test_who_asks_for_an_automatic_capture(rank, slow_count, waiting_ms, asks_at):
    phase = SimpleNamespace()
    watch, asked = SlowdownWatch(phase), []
    for number in range(60):
        ms, waited_ms = (200, waiting_ms) if 20 <= number < 20 + slow_count else (100, 10)
        phase.latest = tuple(Iteration("train", number, 0, ms * 10**6, ms * 10**6))
        phase.latest_detail = Detail("train", number, [row(WAIT, None, 0, waited_ms * 10**6)], stream=0)
        asked += [number] * watch.should_ask(rank, [])
    assert asked[:1] == [asks_at] * (asks_at is not None)
