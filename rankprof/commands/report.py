from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from rankprof.commands import RUN_HELP, BadInput, user_path

if TYPE_CHECKING:
    from rankprof.analysis.report import Report
    from rankprof.analysis.runs.run import Run
    from rankprof.analysis.traces.sources import Sources

ABOUT = "say what is wrong with a run, where, what it costs and what to try"
_TRACES = "torch.profiler traces, Ascend profiler folders or Flight Recorder dumps"
_NO_STACKS = (
    "the run has no stack samples for a flame graph: it has no iteration after warm-up, ran with RANKPROF_STACKS=0, "
    "or was recorded by an earlier rankprof"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="PATH", help=f"{RUN_HELP}. Or {_TRACES}")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON in place of text")
    shared = "print a summary to paste into an issue, with no folder, user name or host name in it"
    form.add_argument("--markdown", action="store_true", help=shared)
    parser.add_argument("--html", type=user_path, metavar="FILE", help="also write a page that works offline")
    parser.add_argument(
        "--flamegraph", type=user_path, metavar="FILE", help="also write the sampled stacks, for speedscope"
    )


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.traces.sources import find_sources

    sources = find_sources(options.runs)
    return _of_traces(options, sources) if sources.found or sources.problems else _of_run(options)


def _of_traces(options: argparse.Namespace, sources: Sources) -> int:
    from rankprof.analysis.traces.diagnosis import report_of_traces
    from rankprof.anonymous import Anonymiser
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import save, show
    from rankprof.commands.traces import as_bad_input
    from rankprof.exporters import markdown
    from rankprof.exporters.files.report_json import trace_report_object
    from rankprof.exporters.terminal.report import render_traces

    if options.flamegraph is not None:
        raise BadInput("--flamegraph needs a run's stack samples, which traces and dumps do not have")
    sources.problems.extend(f"{path} is left out, as it holds no trace or dump" for path in sources.others)
    with long_work() as mapper, as_bad_input():
        report = report_of_traces(sources, mapper)
    if options.html is not None:
        from rankprof.exporters import page

        save(options.html, [page.render(report).encode()], page.SIGNATURE)
    if options.markdown:
        paths = [*(each.path for each in sources.found), *map(user_path, options.runs)]
        show(markdown.render(report, Anonymiser([], [], paths, [repr(report)])))
    else:
        show([json.dumps(trace_report_object(report), indent=2)] if options.json else render_traces(report))
    return 0


def _of_run(options: argparse.Namespace) -> int:
    from rankprof.analysis.diagnosis import report_of, stack_profiles
    from rankprof.analysis.jobs.whole_job import with_whole_job
    from rankprof.analysis.traces.captures import with_captures
    from rankprof.commands.long_work import long_work
    from rankprof.commands.reading import open_job, save, show
    from rankprof.commands.traces import or_traces
    from rankprof.exporters.files.report_json import report_object
    from rankprof.exporters.terminal.report import render

    with long_work() as mapper:
        with or_traces(options.runs):
            recorded, *_ = runs = open_job(options.runs, mapper)
        report = with_whole_job(report_of(recorded, mapper, options.html is not None), recorded, runs, mapper)
        report = with_captures(report, recorded, mapper)
    if options.flamegraph is not None:
        from rankprof.exporters.files import speedscope

        if not (profiles := stack_profiles(recorded)):
            raise BadInput(_NO_STACKS)
        save(options.flamegraph, [speedscope.render(report.id, profiles)], speedscope.SIGNATURE)
    if options.html is not None:
        from rankprof.exporters import page

        save(options.html, [page.render(report).encode()], page.SIGNATURE)
    if options.markdown:
        show(_markdown(report, runs))
    else:
        show([json.dumps(report_object(report), indent=2)] if options.json else render(report))
    return 0


def _markdown(report: Report, runs: list[Run]) -> list[str]:
    from rankprof.anonymous import Anonymiser, head_of
    from rankprof.exporters import markdown

    records = [record for run in runs for record in run.records]
    texts = [repr((report.diagnosis, report.notes)), *(head_of(run.records[0].path) for run in runs)]
    paths = [path for each in records for path in (each.path, each.path.parent.parent)]
    anonymous = Anonymiser((each.header.host for each in records), (run.id for run in runs), paths, texts)
    return markdown.render(report, anonymous)
