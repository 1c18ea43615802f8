"""Writes the report of the leaderboard's sweeps in an output directory. It reads only `sweeps/` and `records/`."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tta_bench.collect.figures import CaptionedFigure, save_figures
from tta_bench.collect.formats import html, latex, markdown, tabular, text
from tta_bench.collect.results import load_results
from tta_bench.collect.table_layout import Report
from tta_bench.core.errors import InputError
from tta_bench.core.file_io import write_atomic
from tta_bench.leaderboard import ranking, tables
from tta_bench.leaderboard.heat_map import plot_heat_map
from tta_bench.leaderboard.outside_check import build_outside_check_report
from tta_bench.leaderboard.results import BackboneResults, load_study
from tta_bench.leaderboard.tasks import RANKING, STEADY_DEVELOPMENT_TASKS, STREAMS, TASKS, Task
from tta_bench.paper.reference import FUNOTTA_PAPER
from tta_bench.storage.output_directory import OutputDirectory

logger = logging.getLogger(__name__)


def export_leaderboard(output_directory: OutputDirectory, tasks: Sequence[Task], seeds: Sequence[int] = ()) -> str:
    """Write the tables and figures, and return the main tables as text.

    Args:
        output_directory: Its `leaderboard/` receives the files, in a subdirectory for a subset of tasks or seeds.
        tasks: The tasks to report.
        seeds: The seeds to report; by default all.

    Raises:
        InputError: The directory has no result of these tasks and seeds.
    """
    sweeps = load_results(output_directory)
    medical_tasks = [task for task in tasks if task.is_medical]
    rankings = load_study(sweeps, RANKING, medical_tasks, ["auc", "pairwise-auc", "f1"], seeds)
    checks = load_study(sweeps, RANKING, [task for task in tasks if not task.is_medical], ["auc", "accuracy"], seeds)
    stream_studies = load_study(sweeps, STREAMS, medical_tasks, ["auc", "f1"], seeds)
    reports = {
        "leaderboard": [
            _add_footnotes(tables.build_ranking_report(*pair), pair[0]) for pair in _pair_streams(rankings)
        ],
        "pacs": [_add_footnotes(build_outside_check_report(*pair), pair[0]) for pair in _pair_streams(checks)],
        "streams": [_add_footnotes(tables.build_stream_report(results), results) for results in stream_studies],
    }
    if not any(reports.values()):
        raise InputError(
            f"{output_directory.root} has no result of `tta-bench leaderboard` on the tasks "
            + ", ".join(task.name for task in tasks)
            + (f" with the seeds {list(seeds)}" if seeds else "")
        )
    subset_names = [task.name for task in tasks if len(tasks) < len(TASKS)] + [f"seed-{seed}" for seed in seeds]
    directory = output_directory.root / "leaderboard" / "+".join(subset_names)
    figures = [plot_heat_map(*pair, _list_footnotes(pair[0])) for pair in _pair_streams(rankings)]
    save_figures(figures, directory)
    for name, results in {"leaderboard": rankings, "pacs": checks, "streams": stream_studies}.items():
        if reports[name]:
            _write_report(directory, name, reports[name], results, figures if results is rankings else [])
    logger.info("Tables and figures are in %s.", directory)
    return text.render_text([report.layouts[0] for group in reports.values() for report in group])


def _pair_streams(study_results: Sequence[BackboneResults]) -> Iterator[tuple[BackboneResults, str]]:
    for results in study_results:
        yield from ((results, stream) for stream in results.streams if not ranking.select_runs(results, stream).empty)


def _list_footnotes(results: BackboneResults) -> list[str]:
    grids = list(results.algorithm_grids.values())
    footnotes = FUNOTTA_PAPER.list_footnotes(grids)
    titles = dict.fromkeys(task.title for task, _ in results.sweeps if task.name in STEADY_DEVELOPMENT_TASKS)
    if titles and any(grid.algorithm == "steady" for grid in grids):
        footnotes.append(f"Steady's design was chosen with target labels of these tasks: {', '.join(titles).lower()}.")
    return footnotes


def _add_footnotes(report: Report, results: BackboneResults) -> Report:
    notes = _list_footnotes(results)
    return replace(report, layouts=[replace(layout, notes=[*layout.notes, *notes]) for layout in report.layouts])


def _write_report(
    directory: Path,
    name: str,
    reports: Sequence[Report],
    study_results: Sequence[BackboneResults],
    figures: Sequence[CaptionedFigure],
) -> None:
    layouts = [*report.layouts for report in reports]
    contents = {
        f"{name}.md": markdown.render_markdown(layouts),
        f"{name}.tex": latex.render_latex(layouts),
        f"{name}.html": html.render_html(layouts, figures, tables.SELECTION_RULE),
        f"{name}.csv": tabular.render_csv([*report.records for report in reports]),
        f"{name}-runs.csv": tabular.render_csv([*tables.list_run_records(results) for results in study_results]),
    }
    for file_name, content in contents.items():
        write_atomic(directory / file_name, content)
