"""The table that `sweep` prints: each algorithm's averages and their change from the source model, without tests."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from tta_bench.collect.formats.text import format_grid, render_text
from tta_bench.collect.options import ReportOptions
from tta_bench.collect.reference import Reference
from tta_bench.collect.report import captions
from tta_bench.collect.report.scores import format_score_cell
from tta_bench.collect.results import Column, SweepResults
from tta_bench.collect.score_table import ScoreRow, ScoreTable
from tta_bench.collect.table_builder import build_table_groups
from tta_bench.collect.table_layout import (
    MISSING_VALUE_TEXT,
    FormattedCell,
    Header,
    Section,
    TableLayout,
    format_number_cell,
    format_signed,
)
from tta_bench.metrics import METRICS
from tta_bench.storage.sweep_index import FORGETTING

_CHANGE_DECIMALS = 2
_NEGLIGIBLE_FLIPPED_PERCENT = 1


def render_summary(results: SweepResults, line_width: int, reference: Reference | None = None) -> str:
    """Return one table for each stream and selection rule.

    Args:
        results: The sweep.
        line_width: The width of the terminal. The targets get columns of their own only if those fit.
        reference: The publication whose notes are added where they apply.
    """
    layouts = []
    for tables in build_table_groups(results, ReportOptions(with_tests=False), reference):
        flipped_percents = [[_compute_flipped_percent(table, row) for row in table.rows] for table in tables]
        forgetting_columns = [column for column in tables[0].columns if column.target == FORGETTING]
        for columns in ([*tables[0].target_columns, *forgetting_columns], forgetting_columns, []):
            layout = _build_layout(tables, columns, flipped_percents)
            if len(format_grid(layout)[-1]) <= line_width:
                break
        layouts.append(layout)
    return render_text(layouts, line_width)


def _build_layout(
    tables: Sequence[ScoreTable], columns: Sequence[Column], flipped_percents: Sequence[Sequence[float | None]]
) -> TableLayout:
    """Return the first metric in each of `columns`, and the average of every metric."""
    first = tables[0]
    header: Header = [("", ["Method"])]
    if columns:
        header.append((METRICS[first.metrics[0]].title, [column.title for column in columns]))
    average_titles = ["Mean", "Change"] if first.baseline else ["Mean"]
    header += [(f"Average {METRICS[metric].title}", average_titles) for metric in first.metrics]
    header.append(("", ["Flipped"]))
    sections, notes = [], ["Flipped: the percentage of images whose predicted class differs from the source model's."]
    for table, percents in zip(tables, flipped_percents, strict=True):
        rows = [
            [*_format_scores(table, row, columns), format_number_cell(percent)]
            for row, percent in zip(table.rows, percents, strict=True)
        ]
        sections.append(Section(table.title, rows))
        notes += _describe_negligible_rows(table, percents)
    notes += [*captions.list_excluded_runs(table) for table in tables]
    notes += [*captions.list_footnotes(table) for table in tables]
    return captions.create_layout(first, header, sections, notes=notes)


def _format_scores(table: ScoreTable, row: ScoreRow, columns: Sequence[Column]) -> Iterator[FormattedCell]:
    """Yield a row's title and scores. Ranks are left out, because they mislead without the tests."""
    yield FormattedCell(row.algorithm_grid.title)
    for column in columns:
        yield replace(format_score_cell(table, row, column, table.metrics[0]), rank=None, std_text="", marks="")
    for metric in table.metrics:
        average = format_score_cell(table, row, table.average_column, metric)
        if metric == table.metrics[0]:  # a mark on any target's run is shown once, on the first average
            average = replace(average, marks=" ".join(filter(None, [*_list_marks(row), average.marks])))
        yield replace(average, rank=None)
        if table.baseline:
            yield _format_change(table, row, table.baseline, metric)


def _list_marks(row: ScoreRow) -> Iterator[str]:
    if any(cell.collapsed for cell in row.cells.values()):
        yield captions.COLLAPSED_MARK
    if any(cell.inactive for cell in row.cells.values()):
        yield captions.INACTIVE_MARK


def _format_change(table: ScoreTable, row: ScoreRow, baseline: ScoreRow, metric: str) -> FormattedCell:
    """Return the mean difference of the averages, over the seeds that both rows have."""
    if row is baseline:
        return FormattedCell("")
    values, baseline_values = (item.cells[table.average_column, metric].values for item in (row, baseline))
    differences = [value - baseline_values[seed] for seed, value in values.items() if seed in baseline_values]
    return FormattedCell(format_signed(fmean(differences), _CHANGE_DECIMALS) if differences else MISSING_VALUE_TEXT)


def _compute_flipped_percent(table: ScoreTable, row: ScoreRow) -> float | None:
    """Return the mean, over a row's runs, of the percentage of images whose class differs from the source model's."""
    percents = []
    for column in table.results.columns:
        cell = row.cells[column, table.metrics[-1]]
        for predictions in filter(None, map(table.results.load_predictions, cell.record_keys.values())):
            classes = predictions.probabilities[cell.settings_index].argmax(axis=1)
            percents.append(100 * (classes != predictions.unadapted.argmax(axis=1)).mean())
    return fmean(percents) if percents else None


def _describe_negligible_rows(table: ScoreTable, flipped_percents: Sequence[float | None]) -> Iterator[str]:
    titles = [
        row.algorithm_grid.title
        for row, percent in zip(table.rows, flipped_percents, strict=True)
        if row is not table.baseline and percent is not None and percent < _NEGLIGIBLE_FLIPPED_PERCENT
    ]
    if titles:
        yield (
            f"Under {_NEGLIGIBLE_FLIPPED_PERCENT}% flipped on {table.title}: {captions.join_limited(titles)}. "
            "With these settings, they make almost the same decisions as the source model."
        )
