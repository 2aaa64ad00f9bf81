from __future__ import annotations

import argparse
import contextlib
import math
import sys
import time
from typing import TYPE_CHECKING

from rankprof.commands import FAILED, RUN_HELP, BadInput, chosen_ranks, numbers_in
from rankprof.files import replace
from rankprof.schema import CAPTURE_EXTRAS, CAPTURE_REQUEST, MAX_CAPTURED, RUNNING, TRAIN, Request
from rankprof.text import one_line, say

if TYPE_CHECKING:
    from rankprof.analysis.runs.run import Run

ABOUT = "ask a running job for a kernel trace of its next iterations"
# For the record to reach us and the request to reach the ranks, so that they all start together.
_LEAD_NS = 2e9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=RUN_HELP)
    parser.add_argument("--ranks", type=numbers_in, metavar="LIST", help="such as 0,2,8-15 (default: all)")
    parser.add_argument("--iterations", type=int, default=3, metavar="N", help="how many to capture (default: 3)")
    parser.add_argument("--shapes", action="store_true", help="record operators' shapes, for FLOP/s and bandwidth")
    parser.add_argument("--stacks", action="store_true", help="record Python stacks, for kernels by module")
    parser.add_argument("--no-wait", action="store_true", help="return without waiting for the traces")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.runs.folders import Follower
    from rankprof.commands.reading import open_run

    if not 1 <= options.iterations <= MAX_CAPTURED:
        raise BadInput(f"--iterations must be from 1 to {MAX_CAPTURED}, not {options.iterations}")
    follower = Follower(keep=64)
    folders = sorted({str(record.path.parent) for record in open_run(options.runs, follower=follower).records})
    job = open_run(folders, follower=follower)  # afresh, as the first reading may have taken long
    if job.status != RUNNING:
        raise BadInput(f"run {job.id} is {job.status.replace('_', ' ')}, and only a running job can be captured")
    ranks = [] if options.ranks is None else chosen_ranks(options.ranks, job.world_size)
    extras = tuple(name for name in CAPTURE_EXTRAS if getattr(options, name))
    request = Request(time.time_ns() // 1000, _next_iteration(job), options.iterations, tuple(ranks), extras)
    for folder in {record.path.parent for record in job.records}:
        try:
            replace(folder / CAPTURE_REQUEST, [request.encode()])
        except OSError as error:
            raise BadInput(f"cannot write in {folder}: {error.strerror}") from None
    say(f"asked for iterations {request.first}-{request.first + request.iterations - 1}")
    while not options.no_wait and (status := _outcome(job, request)) is None:
        time.sleep(0.25)
        job = open_run(folders, follower=follower)
    if options.no_wait:
        return 0
    _show_kernels(job, request)
    return status or 0


def _show_kernels(job: Run, request: Request) -> None:
    """On standard error, which leaves the output as a list of paths for a script to read."""
    from rankprof.analysis.traces.diagnosis import diagnose_kernels
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import show
    from rankprof.commands.traces import analyse_ascend_captures, captured
    from rankprof.exporters.terminal.report import render_kernels

    analyse_ascend_captures(job, request.id)
    with long_work() as mapper:
        kernels = captured(job, mapper, request=request.id).kernels
    if kernels.ranks:
        sys.stdout.flush()
        with contextlib.redirect_stdout(sys.stderr):
            print(diagnose_kernels(kernels).verdict, end="\n\n")
            show(render_kernels(kernels))


def _next_iteration(job: Run) -> int:
    first = 0
    for record in job.records:
        if (last := record.last) is not None:
            table = record.phases[TRAIN if TRAIN in record.phases else last.phase]
            recent = map(table.iteration, range(len(table))[-8:])
            pace_ns = max(1, min(max(each.host_ns, each.device_ns or 0) for each in recent))
            first = max(first, int(table.numbers[-1]) + 2 + math.floor(_LEAD_NS / pace_ns))
    return first


def _outcome(job: Run, request: Request) -> int | None:
    """None while some rank has yet to answer."""
    from rankprof.analysis.wording import ranks

    asked = [record for record in job.records if not request.ranks or record.rank in request.ranks]
    answers = {
        record: capture
        for record in asked
        for capture in record.captures
        if capture.request == request.id and (capture.done or capture.refusal)
    }
    if len(answers) < len(asked) and job.status == RUNNING:
        return None
    for record, capture in answers.items():
        if capture.done:
            print(
                one_line(
                    f"rank {record.rank}: in Nsight's report"
                    if capture.path is None
                    else str(record.path.parent / capture.path)
                )
            )
    for refusal in {capture.refusal for capture in answers.values() if capture.refusal}:
        refused = (record.rank for record, each in answers.items() if each.refusal == refusal)
        say(f"{ranks(refused)}: no capture: {refusal}")
    if silent := set(request.ranks or (record.rank for record in asked)) - {record.rank for record in answers}:
        say(f"{ranks(silent)}: no capture: the job is {job.status}, or their records are not in this folder")
    return FAILED if silent or not all(capture.done for capture in answers.values()) else 0
