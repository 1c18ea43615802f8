"""`--report scores`: the main table, and its comparisons with a baseline and with published scores."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from tta_bench.collect.predictions import load_subgroup_predictions
from tta_bench.collect.report import captions
from tta_bench.collect.report.delong import build_delong_layout
from tta_bench.collect.results import Column
from tta_bench.collect.score_table import ScoreCell, ScoreRow, ScoreTable
from tta_bench.collect.table_layout import (
    MISSING_VALUE_TEXT,
    FormattedCell,
    Header,
    Section,
    TableLayout,
    format_interval,
    format_number,
    format_number_cell,
    format_p_value,
    format_settings,
    format_signed,
)
from tta_bench.metrics import METRICS
from tta_bench.storage.sweep_index import UPPER_BOUND

_COMPARISON_HEADERS = ["Change", "p (pairs)", "p (targets)"]


def build_score_layouts(tables: Sequence[ScoreTable]) -> list[TableLayout]:
    """Return the main layout of one stream and rule, then those of the others that apply."""
    layouts = [
        build_main_layout(tables),
        build_matrix_layout(tables),
        build_baseline_layout(tables),
        build_delong_layout(tables),
        build_published_layout(tables),
    ]
    return [layout for layout in layouts if layout and layout.sections]


def format_score_cell(table: ScoreTable, row: ScoreRow, column: Column, metric: str) -> FormattedCell:
    """Return a cell's mean and standard deviation, with its marks, and with n if seeds are missing."""
    cell = row.cells[column, metric]
    if cell.mean is None:
        return FormattedCell(MISSING_VALUE_TEXT)
    marks = [
        captions.COLLAPSED_MARK if cell.collapsed else "",
        captions.INACTIVE_MARK if cell.inactive else "",
        f"(n={len(cell.values)})" if len(cell.values) < len(table.results.index.seeds) else "",
    ]
    return FormattedCell(
        text=format_number(cell.mean),
        value=cell.mean,
        std_text="" if cell.std is None else format_number(cell.std),
        rank=cell.rank,
        star_count=row.cells[table.average_column if table.target_columns == [column] else column, metric].star_count,
        marks=" ".join(filter(None, marks)),
        interval_text=format_interval(cell.interval),
        tooltip=""
        if cell.settings_index is None
        else format_settings(row.algorithm_grid.settings[cell.settings_index]),
    )


def format_row_header(table: ScoreTable, row: ScoreRow) -> list[FormattedCell]:
    """Return the cells under Method and Settings, the number of candidates that the rule chose from."""
    grid = row.algorithm_grid
    candidate_count = 1 if table.rule == "default" else grid.searched
    settings_cell = FormattedCell("") if grid.algorithm == UPPER_BOUND else format_number_cell(candidate_count, 0)
    return [FormattedCell(grid.title), settings_cell]


def make_metric_header(table: ScoreTable, titles: Sequence[str]) -> Header:
    """Return a group of columns for each title, with a column for each metric."""
    return [(title, [METRICS[metric].title for metric in table.metrics]) for title in titles]


def count_images(table: ScoreTable, column: Column) -> int | None:
    """Return the number of images scored in a target's column, in its first record."""
    runs = table.runs[(table.runs["source"] == column.source) & (table.runs["target"] == column.target)]
    if runs.empty:
        return None
    predictions = load_subgroup_predictions(table.results, runs["key"].iloc[0], table.subgroup)
    return len(predictions.labels) if predictions else 0


def build_main_layout(tables: Sequence[ScoreTable]) -> TableLayout:
    """Return algorithms by targets, with a section for each backbone and subgroup. One target has no average."""
    first, sections = tables[0], []
    columns = [column for column in first.columns if column != first.average_column or len(first.target_columns) > 1]
    header = [("", ["Method", "Settings"]), *make_metric_header(first, [column.title for column in columns])]
    for table in tables:
        keys = list(product(columns, table.metrics))
        rows = [
            [*format_row_header(table, row), *(format_score_cell(table, row, *key) for key in keys)]
            for row in table.rows
        ]
        if table.subgroup:
            counts = (FormattedCell(str(count_images(table, column) or 0) if column.site else "") for column, _ in keys)
            rows.append([FormattedCell("Images"), FormattedCell(""), *counts])
        sections.append(Section(table.title, rows))
    return captions.create_layout(first, header, sections, notes=captions.list_all_notes(tables))


def build_matrix_layout(tables: Sequence[ScoreTable]) -> TableLayout | None:
    """Return sources by targets, with a section for each algorithm, for the scheme `all-pairs`."""
    first = tables[0]
    if first.results.index.scheme != "all-pairs":
        return None
    columns = {(column.source, column.target): column for column in first.target_columns}
    sources, targets = (sorted(set(names)) for names in zip(*columns, strict=True))

    def format_matrix_row(table: ScoreTable, row: ScoreRow, source: str) -> list[FormattedCell]:
        cells = [FormattedCell(source)]
        for target, metric in product(targets, table.metrics):
            column = columns.get((source, target))
            cells.append(
                replace(format_score_cell(table, row, column, metric), rank=None) if column else FormattedCell("")
            )
        return cells

    sections = [
        Section(f"{table.title}: {row.algorithm_grid.title}", [format_matrix_row(table, row, name) for name in sources])
        for table in tables
        for row in table.rows
    ]
    return captions.create_layout(
        first, [("", ["Trained on"]), *make_metric_header(first, targets)], sections, "source by target"
    )


def _format_comparisons(table: ScoreTable, row: ScoreRow) -> list[FormattedCell]:
    """Return the cells under `_COMPARISON_HEADERS` for each metric."""
    comparisons = {
        comparison.metric: comparison
        for comparison in table.against_baseline
        if comparison.method == row.algorithm_grid.label
    }
    cells = []
    for metric in table.metrics:
        if (comparison := comparisons.get(metric)) is None:
            cells += [FormattedCell(MISSING_VALUE_TEXT)] * len(_COMPARISON_HEADERS)
            continue
        difference, interval_text = comparison.difference, format_interval(comparison.interval)
        cells.append(FormattedCell(format_signed(difference), difference, interval_text=interval_text))
        cells += [
            FormattedCell(format_p_value(p_value), p_value)
            for p_value in (comparison.holm_pairs, comparison.holm_targets)
        ]
    return cells


def build_baseline_layout(tables: Sequence[ScoreTable]) -> TableLayout:
    """Return each algorithm's change from the baseline, with Holm-corrected p-values."""
    first, sections = tables[0], []
    for table in tables:
        labels = {comparison.method for comparison in table.against_baseline}
        rows = [
            [FormattedCell(row.algorithm_grid.title), *_format_comparisons(table, row)]
            for row in table.rows
            if row.algorithm_grid.label in labels
        ]
        if rows:
            sections.append(Section(table.title, rows))
    header = [("", ["Method"]), *((METRICS[metric].title, _COMPARISON_HEADERS) for metric in first.metrics)]
    return captions.create_layout(first, header, sections, f"against {first.baseline_title}", _describe_tests(first))


def _describe_tests(table: ScoreTable) -> str:
    return (
        f"The mean change from {table.baseline_title} in points, with paired t-tests on (target, seed) pairs and on "
        "target means, each corrected by Holm's method over the rows. Only the second allows for the dependence "
        "between the seeds of one target."
    )


def build_camera_ready_layout(tables: Sequence[ScoreTable]) -> TableLayout:
    """Return the main layout, with the tests as further columns if a baseline was requested."""
    first, layout = tables[0], build_main_layout(tables)
    if first.options.baseline is None:
        return layout
    header = [
        (f"{METRICS[metric].title} against {first.baseline_title}", _COMPARISON_HEADERS) for metric in first.metrics
    ]
    sections = []
    for table, section in zip(tables, layout.sections, strict=True):
        comparisons = [_format_comparisons(table, row) for row in table.rows]
        if table.subgroup:
            comparisons.append([FormattedCell("")] * len(comparisons[0]))  # the row of image counts
        sections.append(
            Section(section.title, [[*scores, *tests] for scores, tests in zip(section.rows, comparisons, strict=True)])
        )
    return replace(
        layout, header=[*layout.header, *header], sections=sections, notes=[_describe_tests(first), *layout.notes]
    )


def _format_published_cell(cell: ScoreCell) -> FormattedCell:
    if (difference := cell.published_difference) is None:
        return FormattedCell(MISSING_VALUE_TEXT)
    text = f"{format_number(cell.mean)} / {format_number(cell.published)} ({format_signed(difference)})"
    return FormattedCell(text, difference)


def build_published_layout(tables: Sequence[ScoreTable]) -> TableLayout | None:
    """Return each score beside the published one, for the rows that have one."""
    first, sections = tables[0], []
    if first.published_scores is None:
        return None
    columns = [*first.results.columns, *filter(None, [first.published_average_column])]
    keys = list(product(columns, first.metrics))
    for table in tables:
        rows = [
            [FormattedCell(row.algorithm_grid.title), *(_format_published_cell(row.cells[key]) for key in keys)]
            for row in table.rows
            if any(row.cells[key].published is not None for key in keys)
        ]
        if rows:
            sections.append(Section(table.title, rows))
    header = [("", ["Method"]), *make_metric_header(first, [column.title for column in columns])]
    return captions.create_layout(first, header, sections, "beside the paper", first.published_scores.caption)
