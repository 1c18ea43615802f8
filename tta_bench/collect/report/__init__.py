"""Renders a report from sweeps and options."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tta_bench.collect.formats import LAYOUT_RENDERERS
from tta_bench.collect.options import ReportOptions, parse_names, resolve_rules
from tta_bench.collect.predictions import has_metadata_column
from tta_bench.collect.reference import Reference
from tta_bench.collect.report import captions
from tta_bench.collect.report.cells import list_cell_records, list_table_records
from tta_bench.collect.report.classes import build_class_report
from tta_bench.collect.report.cost import build_cost_report
from tta_bench.collect.report.ranks import build_rank_report, compute_rankings
from tta_bench.collect.report.recalibration import build_recalibration_report
from tta_bench.collect.report.scores import build_camera_ready_layout, build_score_layouts
from tta_bench.collect.results import SweepResults
from tta_bench.collect.score_table import ScoreTable
from tta_bench.collect.table_builder import build_table_groups
from tta_bench.collect.table_layout import Report
from tta_bench.core.errors import InputError, format_unknown_name
lazy from tta_bench.collect import figures
lazy from tta_bench.collect.formats import html, tabular

__all__ = ["ReportOptions", "render_report"]

logger = logging.getLogger(__name__)

_GROUP_REPORTS = {"cost": build_cost_report, "classes": build_class_report, "recalibration": build_recalibration_report}


def render_report(
    sweeps: Sequence[SweepResults],
    output_format: str,
    options: ReportOptions,
    figure_directory: Path | None = None,
    reference: Reference | None = None,
) -> str:
    """Return the report as text.

    Args:
        sweeps: The sweeps to report.
        output_format: A value of `--format`.
        options: What to report.
        figure_directory: Where to write the figures, as PDF and PNG.
        reference: The publication whose scores, notes and figures are added where they apply.

    Raises:
        InputError: An option names something that no sweep has, or does not apply.
    """
    _check_report_options(options)
    sweeps = _filter_sweeps(sweeps, options)
    table_options = replace(options, rules=["all"]) if output_format == "html" else options
    groups = [*build_table_groups(results, table_options, reference) for results in sweeps]
    tables = [*group for group in groups]
    if options.published and not any(table.published_scores for table in tables):
        raise InputError(f"--published: {reference.scope if reference else 'no publication is given'}")
    report = _build_report(groups, output_format, options)

    plotted = []
    if figure_directory or output_format == "html":
        plotted = [*figures.plot_figures(results, options, reference) for results in sweeps]
        if options.report == "ranks":
            plotted += figures.plot_rank_diagrams(compute_rankings(tables))
    if figure_directory:
        figures.save_figures(plotted, figure_directory)

    if output_format == "csv":  # CSV cannot hold the notes
        for note in dict.fromkeys(*captions.list_excluded_runs(table) for table in tables):
            logger.warning("%s", note)
        return tabular.render_csv(report.records)
    if output_format == "json":
        return tabular.render_json(report.records)
    if output_format == "html":
        return html.render_html(report.layouts, plotted, resolve_rules(options.rules, sweeps[0].index)[0])
    return LAYOUT_RENDERERS[output_format](report.layouts)


def _check_report_options(options: ReportOptions) -> None:
    """Refuse an option that the requested report would ignore."""
    supported_reports = {
        "--group-by": (options.group_by, {"scores", "classes"}),
        "--bootstrap": (options.resample_count, {"scores"}),
        "--baseline": (options.baseline, {"scores"}),
        "--average-over": (options.average_over, {"scores"}),
        "--metric": (options.metrics, {"scores", "cost", "classes", "ranks"}),
        "--published": (options.published, {"scores"}),
    }
    for option, (value, reports) in supported_reports.items():
        if value and options.report not in reports:
            raise InputError(f"{option} does not apply to --report {options.report}")


def _filter_sweeps(sweeps: Sequence[SweepResults], options: ReportOptions) -> list[SweepResults]:
    """Apply `--algorithm` and `--target`, and drop the sweeps without those rows, targets or `--group-by` column."""
    known_labels = dict.fromkeys(grid.label for results in sweeps for grid in results.algorithm_grids)
    known_targets = dict.fromkeys(*(column.site, column.target) for results in sweeps for column in results.columns)
    labels = parse_names("--algorithm", options.algorithms, known_labels)
    targets = parse_names("--target", options.targets, known_targets)
    views = [results.create_view(labels, targets) for results in sweeps]
    views = [view for view in views if view.algorithm_grids and view.columns]
    if not views:
        raise InputError(f"no sweep has both one of --algorithm {labels} and one of --target {targets}")
    if options.group_by:  # if no sweep has the column, list_subgroups raises the error
        views = [view for view in views if has_metadata_column(view, options.group_by)] or views
    if options.baseline is not None and not any(view.get_algorithm_grid(options.baseline) for view in views):
        baselines = (grid.label for view in views for grid in view.index.methods)
        raise InputError(format_unknown_name("--baseline", options.baseline, baselines))
    return views


def _build_report(groups: Sequence[Sequence[ScoreTable]], output_format: str, options: ReportOptions) -> Report:
    tables = [*group for group in groups]
    if options.report == "ranks":
        return build_rank_report(compute_rankings(tables))
    if options.report in _GROUP_REPORTS:
        reports = list(map(_GROUP_REPORTS[options.report], groups))
        return Report([*report.layouts for report in reports], [*report.records for report in reports])
    match output_format:
        case "csv":
            return Report([], list_cell_records(tables))
        case "json":
            return Report([], list_table_records(tables))
        case "latex-tabular":
            return Report(list(map(build_camera_ready_layout, groups)), [])
    return Report([*build_score_layouts(group) for group in groups], [])
