"""Runs the commands in this process, and reads their figures back as a user would see them."""

import base64
import contextlib
import gzip
import io
import json
import re
from pathlib import Path

from json_schemas import parsed

from rankprof.cli import main


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(map(str, arguments)))
    return output.getvalue()


def as_json(*arguments):
    return parsed(arguments[0], printed(*arguments, "--json"))


def report_json(folder):
    return as_json("report", folder)


def page_of(folder):
    """The page's text, and the data of its charts."""
    printed("report", folder, "--html", "page.html")
    text = Path("page.html").read_text()
    (packed,) = re.findall(r'<script id="data" type="text/plain">(.*?)</script>', text)
    return text, json.loads(gzip.decompress(base64.b64decode(packed)))


def step_times(text):
    return [float(ms) for ms in re.findall(r"train: ([\d.]+) ms per iteration", text)]
