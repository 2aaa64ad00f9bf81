"""Captures and `metrics()` on a device. On a simulator, a trace holds only the host's operators."""

from pathlib import Path

import pytest
from harness import DEVICES, KIND, needs_simulator, python, run_folder, slow, timing, torchrun
from kernel_traces import reported

import rankprof
from rankprof.analysis.mapping import one_by_one
from rankprof.analysis.runs.folders import find_runs
from rankprof.commands.traces import analyse_ascend_captures

SOURCE = """
    import os, planted, torch, rankprof
    device = planted.start()
    torch.ones(1, device=device)
    if planted.KIND == "npu":
        import torch_npu.profiler as vendor
        handler = vendor.tensorboard_trace_handler("its own", analyse_flag=False)
    for name in ("plain", "trace", "nsight")[: 2 + (planted.KIND == "cuda")]:
        os.environ["RANKPROF_CAPTURE"] = "" if name == "plain" else "3-4"
        os.environ["NSYS_PROFILING_SESSION_ID"] = "1" if name == "nsight" else ""
        with rankprof.profile(name):
            syncs, seen = planted.counter("host_syncs"), []
            for _ in rankprof.iterate(range(8)):
                planted.work(5)
                torch.ones(4, device=device).sum()
                planted.time.sleep(0.02)
                seen.append((planted.counter("profiler_starts"), planted.counter("profiler_stops"), rankprof.metrics()))
            planted.tell(**{name: {"syncs": planted.counter("host_syncs") - syncs, "seen": seen}})
    if planted.KIND == "npu":
        with vendor.profile(on_trace_ready=handler):
            torch.ones(4, device=device).sum()
"""


@needs_simulator
@timing
def test_metrics_never_wait_and_a_capture_goes_to_the_right_profiler():
    facts = python(SOURCE).facts[0]
    assert (facts["plain"]["syncs"], facts["plain"]["seen"][-1][2]["iteration"] >= 5) == (0, True)
    (capture,) = rankprof.load("trace").records[0].captures
    assert (capture.tool, capture.first, capture.last) == (
        "torch.profiler" if KIND == "cuda" else "torch_npu.profiler",
        3,
        4,
    )
    assert (capture.done, capture.refusal, (run_folder("trace") / capture.path).exists()) == (True, None, True)
    if KIND == "cuda":
        assert [each[:2] for each in facts["nsight"]["seen"]] == [[0, 0]] * 3 + [[1, 0]] * 2 + [[1, 1]] * 3
    else:
        (ours,) = (run_folder("trace") / capture.path).glob("*/profiler_info.json")
        assert '"_mstx": true' in ours.read_text()
        assert (ours.parent / "FRAMEWORK/torch.op_range").stat().st_size
        assert len(list(Path("its own").glob("*/profiler_info.json"))) == 1


@slow
@timing
@pytest.mark.skipif(KIND != "cpu" and DEVICES < 4, reason="needs 4 devices")
def test_a_lasting_slowdown_is_captured_once_on_the_slow_rank_and_a_peer_and_changes_no_weight(capsys):
    source = """
        import os, planted, torch, rankprof
        device, rank = planted.start(), int(os.environ["RANK"])
        for name, capture, scale in (("plain", "", 0), ("auto", "auto", 1)):
            os.environ["RANKPROF_CAPTURE"] = capture
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to(device))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with rankprof.profile(name):
                for number in range(90):
                    loss = model(torch.full((2,), number + rank / 4).to(device)).sum()
                    with rankprof.span("extra"):
                        planted.work(scale * (250 if number >= 40 and rank == 2 else 80))
                    loss.backward()
                    optimizer.step()
            planted.tell(**{name: model.module.weight.cpu().tolist()})
        planted.finish()
    """
    facts = torchrun(4, source).facts
    assert [facts[rank]["auto"] for rank in range(4)] == [facts[rank]["plain"] for rank in range(4)]
    captures = [[each.first for each in record.captures if each.done] for record in rankprof.load("auto").records]
    assert captures == [[], [], captures[2][:1], captures[2][:1]]
    assert captures[2][0] > 50
    analyse_ascend_captures(find_runs(["auto"], one_by_one).runs[0])
    traces = reported(capsys, "auto")["kernels"]
    assert [(each["rank"], each["steps"]) for each in traces] == [(2, 3), (3, 3)]
    assert {each["name"] for each in traces[0]["by_range"]} >= {"backward", "optimizer"}
