from pathlib import Path

import numpy
import pytest
import torch

import rankprof
from rankprof.settings import Settings, with_variables


def loop(count=3):
    for _ in rankprof.iterate(range(count)):
        pass


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rankprof.profile(warmup=-1), ValueError, "warmup must be from 0"),
        (lambda: rankprof.profile(warmup=1.5), TypeError, "warmup must be a whole number"),
        (lambda: rankprof.profile(barrier="no"), TypeError, "barrier must be True or False"),
        (lambda: rankprof.profile(config=4), TypeError, "config must be a string"),
        (lambda: rankprof.profile(""), ValueError, "dir must not be empty"),
        (lambda: rankprof.profile(meta=[1]), TypeError, "meta must be a mapping"),
        (lambda: rankprof.profile(meta={"pp_size": "../x"}), TypeError, "pp_size"),
        (lambda: rankprof.profile(meta={"vocabulary": "x" * 70_000_000}), ValueError, "meta is too large"),
        (lambda: rankprof.profile(meta={"ids": [[0] * 10**4] * 10**6}), ValueError, "meta is too large"),
        (lambda: rankprof.span(print), TypeError, "a span's name must be a string"),
        (lambda: rankprof.count(tokens=torch.tensor(3)), TypeError, "tokens must be a number, not Tensor"),
        (lambda: rankprof.count(tokens=2.5), TypeError, "tokens must be a whole number"),
        (lambda: rankprof.count(flops=float("nan")), ValueError, "flops must be finite"),
        (lambda: rankprof.iteration(3), TypeError, "phase must be a string"),
        (lambda: rankprof.iterate(3), TypeError, "needs an iterable"),
        (lambda: rankprof.watch(print), TypeError, "needs a torch.nn.Module"),
        (lambda: rankprof.benchmark(print, repeat=0), ValueError, "repeat must be from 1"),
        (lambda: rankprof.ring_pass("sideways"), ValueError, '"fwd" or "bwd"'),
        (lambda: rankprof.ring_pass().step().compute(3), TypeError, "pair of whole numbers"),
    ],
)
def test_a_bad_argument_raises_with_its_name(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_variable_wins_over_its_argument(monkeypatch):
    for name, value in {"DIR": "theirs", "CONFIG": "label", "WARMUP": "1", "BARRIER": "1"}.items():
        monkeypatch.setenv(f"RANKPROF_{name}", value)
    with rankprof.profile("ours", config="other", warmup=3):
        loop()
    run = rankprof.load("theirs")
    table = run.table("iterations")
    assert (run.config, table["warmup"], table["gated"]) == ("label", [True, False, False], [True] * 3)
    assert not Path("ours").exists()


@pytest.mark.parametrize(
    ("name", "text", "field", "value"),
    [
        *[("BARRIER", text, "barrier", True) for text in ("1", "True", " YES ", "on", "1\r")],
        *[("RING", text, "ring", False) for text in ("0", "false", "Off")],
        ("WARMUP", " 10\r", "warmup", 10),
        ("WARMUP", "", "warmup", 2),
        ("CONFIG", "dp2\r", "config", "dp2"),
        ("DIR", "~/runs", "dir", str(Path.home() / "runs")),
        ("DIR", "runs\r", "dir", "runs"),
        *[("PROMETHEUS", text, "prometheus", None) for text in ("off", "0", "False", "disabled", "none")],
        ("PROMETHEUS", "./off", "prometheus", "./off"),
    ],
)
def test_variables_may_be_spelt_as_people_spell_them(monkeypatch, capsys, name, text, field, value):
    monkeypatch.setenv(f"RANKPROF_{name}", text)
    assert getattr(with_variables(Settings()), field) == value
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("RANKPROF_WARMUP", "-3", "a whole number from 0 up"),
        ("RANKPROF_WARMUP", "4.8", "a whole number from 0 up"),
        ("RANKPROF_WARMUP", "nan", "a whole number from 0 up"),
        ("RANKPROF_BARRIER", "disabled", "one of 0, false, no, off to turn it off"),
        ("RANKPROF", "ture", "one of 1, true, yes, on to turn it on"),
        ("RANKPROF_PROMETHEUS", "on", "must name a folder"),
        ("RANKPROF_DIR", "off", "must name a folder"),
        ("RANKPROF_WARMPU", "1", "nearest is RANKPROF_WARMUP"),
        ("rankprof_dir", "x", "nearest is RANKPROF_DIR"),
    ],
)
def test_a_bad_variable_gets_one_warning_at_start_up_and_training_goes_on(monkeypatch, capsys, name, text, advice):
    monkeypatch.setenv(name, text)
    with rankprof.profile():
        (warning,) = capsys.readouterr().err.splitlines()
        loop()
    assert name in warning
    assert advice in warning
    assert "ignoring" not in capsys.readouterr().err
    assert rankprof.load("rankprof-runs").table("iterations")["warmup"] == [True, True, False]


def test_meta_takes_what_training_code_has_at_hand():
    meta = {"dtype": torch.bfloat16, "shape": torch.Size([1, 2]), "steps": numpy.int64(3), "loss": float("nan")}
    with rankprof.profile("runs", meta=meta):
        loop()
    assert rankprof.load("runs").meta == {"dtype": "torch.bfloat16", "shape": [1, 2], "steps": 3, "loss": "nan"}
