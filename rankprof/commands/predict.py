from __future__ import annotations

import argparse
import sys

from rankprof.commands import BadInput, user_path

ABOUT = "predict memory and time for the layouts of a sweep file, without running them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=user_path, metavar="FILE", help="a sweep file, which needs no command")
    parser.add_argument(
        "--from",
        dest="sources",
        type=user_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="runs, a sweep's folder, peak_memory.csv, step_time_summary.csv, or a Hugging Face config.json",
    )
    parser.add_argument("--memory-limit", metavar="SIZE", help="such as 60GiB, in place of the file's")
    parser.add_argument("--explain", metavar="CONFIG", help="show the parts of this layout, not of the best")
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")
    parser.add_argument("--html", type=user_path, metavar="FILE", help="also write a page that works offline")


def run(options: argparse.Namespace) -> int:
    from rankprof.analysis.predicting.job import Refusal
    from rankprof.analysis.predicting.predictor import Predictor
    from rankprof.sweep.evidence import measurements_in
    from rankprof.sweep.model_table import read_config
    from rankprof.sweep.plan import limit_of, read_grid

    grid = read_grid(options.file)
    limit_bytes, configs = (
        limit_of(grid, options.memory_limit),
        [each for each in options.sources if each.suffix.lower() == ".json"],
    )
    model = {key: value for each in (*map(read_config, configs), grid.model) for key, value in each.items()}
    try:
        measurements, notes = measurements_in([each for each in options.sources if each not in configs], grid.ranks)
        prediction = Predictor(model, measurements, limit_bytes).predict(grid.choices)
    except Refusal as error:
        raise BadInput(str(error)) from None
    prediction = prediction._replace(refused={**prediction.refused, **grid.skipped}, notes=[*prediction.notes, *notes])
    explained = next((each for each in prediction.layouts if each.config.lower() == str(options.explain).lower()), None)
    if options.explain is not None and explained is None:
        why = prediction.refused.get(options.explain, f"the grid has labels such as {prediction.layouts[0].config}")
        raise BadInput(f"--explain: there is no prediction for {options.explain}; {why}")
    if options.html is not None:
        from rankprof.commands.reading import save
        from rankprof.exporters import page

        save(options.html, [page.render_prediction(prediction, explained, options.file.name).encode()], page.SIGNATURE)
    if options.json:
        from rankprof.exporters.files.prediction_json import render as render_json

        sys.stdout.writelines(render_json(prediction))
        return 0

    from rankprof.commands.reading import show
    from rankprof.exporters.terminal.prediction import render

    show(render(prediction, explained))
    return 0
