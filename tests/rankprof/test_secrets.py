"""Credentials stay out of the files that people share. Each one here is made up as the test runs."""

import argparse
import hashlib
import subprocess
import sys
from pathlib import Path

import pytest
from harness import exported

import rankprof
from rankprof.cli import main

RANDOM = hashlib.sha256(b"made up").hexdigest()[:34]
TOKEN, PASSWORD = f"hf_{RANDOM}", "correct-horse"


def everything_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()).decode(errors="replace")


def shared_after(error, capsys):
    with pytest.raises(type(error)), rankprof.profile("shared/runs"):
        list(rankprof.iterate(range(3)))
        raise error
    for options in ([], ["--json"], ["--html", "shared/page.html"]):
        assert main(["report", "shared/runs", *options]) == 0
    assert main(["timeline", "shared/runs", "-o", "shared/timeline.json"]) == 0
    return everything_in("shared") + "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("error", "secret", "kept"),
    [
        (subprocess.CalledProcessError(1, ["hf", "upload", "--token", TOKEN]), RANDOM, "non-zero exit status 1"),
        (subprocess.CalledProcessError(1, f"mysql -uroot -p{PASSWORD} db"), PASSWORD, "mysql"),
        (subprocess.TimeoutExpired(["wandb", "login", PASSWORD], 5), PASSWORD, "timed out after 5"),
        (OSError(f"cannot reach https://me:{PASSWORD}@example.invalid/x"), PASSWORD, "example.invalid/x"),
        (ValueError(f"403 for /bucket/x?sig={PASSWORD}&part=2"), PASSWORD, "part=2"),
        (ValueError(f"headers were {{'Authorization': 'Bearer {PASSWORD}'}}"), PASSWORD, "Authorization"),
        (OSError(f"cannot reach postgres://me:p@a/{PASSWORD}@example.invalid"), PASSWORD, "example.invalid"),
        (ValueError(f"Invalid API key: {PASSWORD}"), PASSWORD, "Invalid API key"),
        (ValueError(f"called with PGPASSWORD=b'{PASSWORD}'"), PASSWORD, "called with"),
        (ValueError(f"the server refused {RANDOM}"), RANDOM, "the server refused"),
        (ValueError(f"login failed for {PASSWORD}!x"), f"{PASSWORD}!x", "login failed for"),
    ],
)
def test_an_error_is_recorded_without_its_secret(error, secret, kept, monkeypatch, capsys):
    monkeypatch.setenv("DB_PASSWORD", f"{PASSWORD}!x")
    shared = shared_after(error, capsys)
    assert (secret in shared, kept in shared, type(error).__name__ in shared) == (False, True, True)


def test_an_ordinary_error_is_recorded_whole(capsys):
    message = "Wav2Vec2ForSequenceClassification got max_tokens=4096, but mat1 and mat2 are 2x3 and 4x5"
    assert message in shared_after(RuntimeError(message), capsys)


def test_meta_loses_its_secrets_and_keeps_the_rest():
    arguments = argparse.Namespace(lr=0.1, tokenizer="gpt2", max_tokens=8, eos_token="</s>", hf_token=PASSWORD)
    others = {"note": TOKEN, **dict.fromkeys(("slack_webhook_url", "api_keys", "authtoken", "hf_token_read"), PASSWORD)}
    with rankprof.profile("runs", meta={**vars(arguments), "logging": {"apiKey": PASSWORD}, **others}):
        list(rankprof.iterate(range(3)))
    assert (PASSWORD in everything_in("runs"), RANDOM in everything_in("runs")) == (False, False)
    assert " lr=0.1 tokenizer=gpt2 max_tokens=8 eos_token=</s> " in exported("runs")["timings_pp1_world1_summary.txt"]


def test_a_sweep_keeps_neither_its_command_nor_its_variables():
    Path("job.py").write_text("import os\nraise ValueError('refused ' + os.environ['WANDB_API_KEY'])")
    Path("s.toml").write_text(
        f"command = [{sys.executable!r}, 'job.py', {TOKEN!r}]\ngrid.dp = 1\n[env]\nWANDB_API_KEY = {PASSWORD!r}\n"
    )
    assert main(["sweep", "s.toml", "-o", "out"]) == 1
    kept = Path("out/dp1-tp1-pp1-cp1-noRC/result.json").read_text() + Path("out/sweep.csv").read_text()
    assert (PASSWORD in kept, RANDOM in kept, kept.count("ValueError: refused")) == (False, False, 2)
