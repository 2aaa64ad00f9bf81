"""`rankprof predict` and `sweep --budget`: their input as people save it, their output, and their refusals."""

import csv
import json
import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, python, run, script, slow
from predicting import FILE, LABELS, MODEL, measured
from records import SHARED, iterations, needs_shared, write_rank

from rankprof.analysis.predicting.saved_tables import read_tables
from rankprof.cli import main
from rankprof.schema import OUT_OF_MEMORY, Fact, MemorySnapshot

TIMES = "optimization_config,iteration_time_ms\ndp8-tp1-pp1-cp1-RC,1234.5\ndp4-tp1-pp2-cp1-noRC,987.25\n"
PEAKS = "optimization_config,rank_id,peak_memory_mb\n" + "".join(
    f"dp4-tp1-pp2-cp1-RC,{n},{9000 + n}\n" for n in range(8)
)
LLAMA = {
    **{"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 32000},
}
GRID = FILE.partition("[model]")[0]


@pytest.fixture
def predict(capsys):
    def call(*arguments, file=FILE):
        """Returns the JSON or the text, or else the error."""
        Path("s.toml").write_text(file)
        status = main(["predict", "s.toml", *map(str, arguments)])
        said = capsys.readouterr()
        assert status == (0 if said.out else 2)
        return json.loads(said.out) if said.out and "--json" in arguments else said.out or said.err

    return call


def write_record(root, label, shape=MODEL, held=None, per_host=8):
    """With `held`, every rank ran out of memory."""
    true = measured(label)
    for rank in range(8):
        lines = [Fact("model_shape", shape), Fact("layout", {"sources": ["Megatron"]})]
        if held is None:
            lines += iterations([true.iteration_ns / 1e6] * 4)
            ending = {"peak": int(true.peaks_bytes[rank * len(true.peaks_bytes) // 8])}
        else:
            lines.append(Fact(OUT_OF_MEMORY, held._asdict()))
            ending = {"status": OUT_OF_MEMORY}
        host = f"node{rank // per_host}"
        path = write_rank(root, lines, rank=rank, world_size=8, run_id=label, config=label, host=host, **ending)
    return path.parent


def test_tables_give_every_rank_a_peak_and_every_layout_a_time_and_mark_what_is_predicted(predict):
    known = [measured(label) for label in LABELS[::4]]
    peaks = (
        f"{each.source},{n},{each.peaks_bytes[n * len(each.peaks_bytes) // 8] / 2**20}"
        for each in known
        for n in range(8)
    )
    Path("peak_memory.csv").write_text("\n".join([PEAKS.split()[0], *peaks]))
    Path("step_time_summary.csv").write_text(
        "\n".join([TIMES.split()[0], *(f"{e.source},{e.iteration_ns / 1e6}" for e in known)])
    )
    before = sorted(Path().iterdir())
    layouts = predict("--from", ".", "--memory-limit", "10GiB", "--json")["layouts"]
    assert sorted(Path().iterdir()) == sorted([*before, Path("s.toml")])
    assert sorted(each["config"] for each in layouts) == sorted(LABELS)
    assert [each["iteration_ms"] for each in layouts] == sorted(each["iteration_ms"] for each in layouts)
    assert {each["fits"] for each in layouts} == {True, False}
    for each in layouts:
        (least_ms, most_ms), true = each["iteration_ms_interval"], measured(each["config"])
        assert each["measured"] == (each["config"] in LABELS[::4]) == (least_ms == most_ms)
        assert least_ms <= each["iteration_ms"] <= most_ms
        assert each["peak_bytes"][::7] == pytest.approx(
            [true.peaks_bytes[0], [*true.peaks_bytes.values()][-1]], rel=0.06
        )
        assert all(low <= peak <= high for peak, (low, high) in zip(each["peak_bytes"], each["peak_bytes_interval"]))
        assert each["fits"] == (max(each["peak_bytes"]) <= 10 << 30)
        if not each["measured"]:
            assert sum(each["parts_ms"].values()) == pytest.approx(each["iteration_ms"], rel=1e-4)
            assert sum(each["parts_bytes"].values()) == pytest.approx(max(each["peak_bytes"]))
    text = predict("--from", "peak_memory.csv", "step_time_summary.csv", "--explain", LABELS[3])
    assert [line.split()[1] for line in text.splitlines()[1:17]].count("predicted") == 12
    assert f"account of {LABELS[3]}" in text
    assert "Predicted fastest: " in text


def test_without_measurements_memory_is_uncalibrated_and_there_is_no_time(predict):
    said = predict("--json")
    assert (said["calibrated"], "uncalibrated" in said["notes"][0], "uncalibrated" in predict()) == (False, True, True)
    assert {(each["measured"], each["iteration_ms"], each["fits"]) for each in said["layouts"]} == {(False, None, None)}


def test_the_shape_may_come_from_a_config_or_a_record(predict):
    Path("config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    batch, expected = "[model]\nsequence = 4096\nglobal_batch = 32\n", predict("--json")["layouts"]
    assert predict("--json", file=f'{GRID}{batch}config = "config.json"')["layouts"] == expected
    assert predict("--from", "config.json", "--json", file=GRID + batch)["layouts"] == expected
    Path("edited.JSON").write_text(json.dumps({**LLAMA, "num_key_value_heads": 8.0, "vocab_size": "32000"}))
    assert predict("--from", "edited.JSON", "--json", file=GRID + batch)["layouts"] == expected
    write_record("runs", LABELS[3])
    assert predict("--from", "runs", "--json", file=GRID)["layouts"] == predict("--from", "runs", "--json")["layouts"]


def test_a_run_of_another_shape_calibrates_and_is_not_shown_as_measured(predict):
    write_record("runs", LABELS[3])
    said = predict("--from", "runs", "--json", file=FILE.replace("layers = 16", "layers = 32"))
    assert not any(each["measured"] for each in said["layouts"])
    assert "1 run had another layers than [model], and only served to calibrate" in said["notes"]
    (deeper,) = [each for each in said["layouts"] if each["config"] == LABELS[3]]
    assert deeper["iteration_ms"] == pytest.approx(measured(LABELS[3], layers=32).iteration_ns / 1e6, rel=0.1)


def test_a_run_on_several_hosts_tells_how_many_ranks_a_node_has(predict):
    write_record("one", LABELS[3])
    write_record("four", LABELS[3], per_host=2)
    told = predict("--from", "one", "--json", file=FILE + "ranks_per_node = 2")
    assert "another ranks_per_node" not in str(told["notes"])
    assert predict("--from", "four", "--json") == told != predict("--from", "one", "--json")


def test_a_grid_may_vary_the_micro_batch(predict):
    said = predict(
        "--json", file=FILE.replace("micro_batch = 1\n", "").replace("[grid]", "[grid]\nmicro_batch = [1, 8]")
    )
    assert "micro_batch =" not in str(said["notes"])
    peaks = {each["config"]: each["peak_bytes"][0] for each in said["layouts"]}
    assert peaks["dp4-tp2-pp1-cp1-mb8-noRC"] > 2 * peaks["dp4-tp2-pp1-cp1-mb1-noRC"]
    assert said["refused"]["dp8-tp1-pp1-cp1-mb8-RC"] == "replicas x micro_batch does not divide global_batch = 32"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TIMES.replace("\n", "\r\n"),
        TIMES.replace("\n", "\r").rstrip(),
        "sep=;\n" + TIMES.replace(",", ";").replace("1234.5", "1.234,50").replace(".25", ",25"),
        "Our runs,\n,\n"
        + TIMES.replace("1234.5", '"1,234.5"').replace("optimization_config", "Optimization Config")
        + ",\n",
        TIMES.replace(",", "\t").replace("987.25", "9.8725E+02").upper(),
        "".join(f'"{line.split(",")[1]}", note, {line.split(",")[0]} \n' for line in TIMES.split()),
    ],
)
def test_a_table_that_was_saved_again_gives_the_same_values(content):
    Path("t.csv").write_bytes(content.encode())
    found = {each.choice.label: each.iteration_ns for each in read_tables([Path("t.csv")], 8)}
    assert found == {"dp8-tp1-pp1-cp1-RC": 1234.5e6, "dp4-tp1-pp2-cp1-noRC": 987.25e6}


@pytest.mark.parametrize(
    "content, message",
    [
        (TIMES.replace("pp2", "pq2"), "line 3: the label 'dp4-tp1-pq2-cp1-noRC' is wrong: 'pq2' is no part"),
        (TIMES.replace("-noRC", ""), "line 3: the label 'dp4-tp1-pp2-cp1' is wrong: it has neither RC nor noRC"),
        (TIMES.replace("dp4", "dp2"), "line 3: dp2-tp1-pp2-cp1-noRC takes 4 ranks, not the sweep file's 8"),
        (TIMES.replace("dp4-tp1", "dp2-ep2"), "line 3: dp2-tp1-ep2-pp2-cp1-noRC is no layout of this model"),
        (TIMES.replace("1234.5", '"1,234"'), "line 2: 1,234 may have thousands or decimals"),
        (TIMES.replace("1234.5", "1234,5"), "line 2: it has more cells than the header"),
        (TIMES.replace("1234.5", "#REF!"), "line 2: iteration_time_ms must be a number"),
        (TIMES.replace("1234.5", ""), "line 2: it has no iteration_time_ms"),
        (TIMES + "dp8-RC,5\n", "line 4: the time of dp8-RC was given before"),
        (TIMES.replace("_ms", "_s"), "line 1: it must have one column"),
        (PEAKS.replace("RC,7", "RC,8"), "line 9: dp4-tp1-pp2-cp1-RC has 8 ranks, so there is no rank 8"),
        (PEAKS.replace("cp1-RC,2", "cp2-RC,2"), "line 4: dp4-tp1-pp2-cp2-RC takes 16 ranks, and the table has only 1"),
        (TIMES.encode("utf-16"), "is not UTF-8"),
        ("", "line 1: there is no header"),
    ],
)
def test_a_wrong_table_gets_one_line_with_the_cause(predict, content, message):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    (line,) = predict("--from", "t.csv").splitlines()
    assert message in line


@pytest.mark.parametrize(
    "file, message",
    [
        (FILE.replace("hidden", "hiden"), "line 10: there is no key hiden; did you mean hidden?"),
        (FILE + 'sharding = "zero4"', "line 18: sharding cannot be 'zero4'; choose from none, zero1"),
        (FILE + "dropout = 0.1", "line 18: dropout takes true or false"),
        (FILE + 'config = "lost.json"', "line 18: lost.json cannot be read"),
        (FILE + 'config = "latent.json"', "the job has latent attention, which the prediction does not cover"),
        (FILE.replace("ffn = 8192", ""), "the model's shape lacks ffn"),
        (FILE + "experts = 8", "needs both experts and experts_per_token"),
        (FILE.replace("kv_heads = 8", "kv_heads = 5"), "line 12: kv_heads = 5 does not divide heads = 16"),
        (FILE + "experts = 2\nexperts_per_token = 4", "line 19: experts_per_token is more than experts = 2"),
        (FILE + 'config = "uneven.json"', "the job has intermediate_size = [8192, 4096] in its config"),
        (FILE.replace("pp = [1, ", "pp = [") + 'sharding = "fsdp"', "a pipeline with fsdp is not covered"),
    ],
)
def test_a_wrong_or_uncovered_model_is_refused_with_the_reason(predict, file, message):
    Path("latent.json").write_text(json.dumps({**LLAMA, "kv_lora_rank": 512}))
    Path("uneven.json").write_text(json.dumps({**LLAMA, "intermediate_size": [8192, 4096]}))
    assert message in predict(file=file)


def test_a_prediction_loads_no_torch():
    Path("s.toml").write_text(FILE)
    job = python("import sys, rankprof.cli as cli\nprint(cli.main(['predict', 's.toml']), 'torch' in sys.modules)")
    assert job.stdout.splitlines()[-1] == "0 False"


def out_of_memory_finding(capsys, capacity_bytes, shape):
    held = MemorySnapshot("train", 0, "forward", None, *[capacity_bytes - 2**20] * 2, request_bytes=2**26)
    held = held._replace(device_used_bytes=held.reserved_bytes, device_total_bytes=capacity_bytes)
    main(["report", str(write_record("runs", "dp8-tp1-pp1-cp1-noRC", shape, held)), "--json"])
    return json.loads(capsys.readouterr().out)["findings"][0]


@pytest.mark.parametrize(
    "capacity_gib, shape, advice",
    [
        (32, {**MODEL, "micro_batch": 4}, "Try micro-batch 2 in place of 4, which is predicted to fit."),
        (12, MODEL, "Try recomputation of every layer, which is predicted to fit."),
        (9, {**MODEL, "sequence_parallel": True}, "Try tp 4 in place of 1, which is predicted to fit."),
        (80, MODEL, "Use a smaller micro-batch, or recomputation."),  # the model does not account for the memory
        (12, {**MODEL, "uncovered": "fp8"}, "Use a smaller micro-batch, or recomputation."),
        (12, None, "Use a smaller micro-batch, or recomputation."),
    ],
)
def test_after_running_out_of_memory_the_report_names_the_smallest_change(capsys, capacity_gib, shape, advice):
    assert out_of_memory_finding(capsys, capacity_gib << 30, shape)["message"].endswith(advice)


JOB = """
    import json, os, sys
    from rankprof.hooks.record.encoder import Encoder
    from rankprof.schema import End, Fact, Header, Iteration
    label, folder = os.environ["RANKPROF_CONFIG"], os.environ["RANKPROF_DIR"] + "/run"
    shape, figures = json.load(open("figures.json"))
    peaks, ns = figures[label]
    with open("started", "a") as file:
        print(label, file=file)
    os.mkdir(folder)
    for rank in range(8):
        peak = int(peaks[rank * len(peaks) // 8])
        lines = [Header(label, rank, 8, "a", 1, "cuda", {}, {}, 1), Fact("config", label), Fact("model_shape", shape)]
        lines += [*(Iteration("train", n, 0, ns, ns, 0, peak, samples=4) for n in range(5)), End(1, "finished", peak)]
        with open(f"{folder}/rank-{rank:05d}.jsonl", "wb") as file:
            file.write(b"".join(map(Encoder().encode, lines)))
"""


def sweep_of_records(shape):
    """Returns the true figures, and the sweep file."""
    truths = {label: measured(label, 1) for label in LABELS}
    figures = {label: ([*each.peaks_bytes.values()], each.iteration_ns) for label, each in truths.items()}
    Path("figures.json").write_text(json.dumps([shape, figures]))
    file = f"command = {[sys.executable, str(script(JOB)), '--{config}']!r}\nmemory_limit = '9 GiB'\n{GRID}"
    Path("s.toml").write_text(file)
    return truths, file


def test_a_budget_for_a_model_that_is_not_covered_says_why_and_keeps_what_it_measured(capsys):
    sweep_of_records({**MODEL, "uncovered": "fp8"})
    assert main(["sweep", "s.toml", "-o", "out", "--budget", "2"]) == 2
    assert "--budget cannot choose a config, as the job has fp8" in capsys.readouterr().err
    assert main(["sweep", "s.toml", "-o", "out", "--budget", "1"]) == 0
    (label,) = Path("started").read_text().split()
    assert f"Fastest within 9216.0 MiB: {label}" in capsys.readouterr().out


def test_a_sweep_keeps_to_its_budget_also_when_resumed_and_writes_no_prediction_as_a_measurement(predict, capsys):
    truths, file = sweep_of_records(MODEL)
    for _ in range(2):
        assert main(["sweep", "s.toml", "-o", "out", "--budget", "3"]) == 0
    assert "The budget left out 13 of the 16 configs" in capsys.readouterr().out
    started = Path("started").read_text().split()
    assert len(started) == 3
    assert all(max(truths[label].peaks_bytes.values()) <= 9 << 30 for label in started)
    for name in ("peak_memory.csv", "step_time_summary.csv"):
        assert {line.split(",")[0] for line in Path("out", name).read_text().split()[1:]} == set(started)
    left = [
        row for row in csv.DictReader(Path("out/sweep.csv").read_text().splitlines()) if row["config"] not in started
    ]
    assert {(row["status"], row["iteration_ms"], row["peak_memory_mb"], row["reason"][:10]) for row in left} == {
        ("not_run", "", "", "predicted:")
    }
    assert {
        each["config"] for each in predict("--from", "out", "--json", file=file)["layouts"] if each["measured"]
    } == set(started)


@slow
@needs_shared
def test_random_subsets_of_the_published_layouts_predict_the_rest():
    folder = SHARED / "layouts"
    said = run(
        [sys.executable, ROOT / "scripts/bench_predict.py", folder / "qwen.toml", folder, "--subsets", "30"]
    ).stdout
    figures = {
        (int(size), name): [float(each) for each in rest]
        for size, name, *rest in re.findall(
            r"(\d) of 20 configs, ([\w ]+): mean error (.*?)%.* (\d+)% inside.* is (.*)%", said
        )
    }
    for key, (most_error, widest) in {(4, "memory"): (2, 5), (8, "time"): (10, 25)}.items():
        error, inside, width = figures[key]
        assert (error < most_error, inside >= 80, width < widest) == (True, True, True), said
